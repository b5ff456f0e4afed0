"""The epilogue of a template that builds its results itself."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from axfuse.codegen.emit.block import Block
from axfuse.codegen.emit.c_types import Term
from axfuse.codegen.emit.kernel import Writer
from axfuse.graph.index import Index, IndexLike
from axfuse.passes.lowered.values import Product, Store, walk


def store_product(writer: Writer, stores: Sequence[Store], position: Mapping[Index, IndexLike], product: Term) -> str:
    products = [value for value in walk(store.value for store in stores) if isinstance(value, Product)]
    block = Block(writer, position, product.width, dict.fromkeys(products, product))
    for store in stores:
        block.store(store)
    return str(block)
