"""What `copy.deepcopy` and `pickle` need to know about graphs."""

from __future__ import annotations

import copyreg
from dataclasses import replace
from typing import Any

from axfuse.graph.index import Index
from axfuse.graph.lengths import Atom, Length
from axfuse.graph.measured import Measured
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.leaves import Contents, Variable
from axfuse.graph.primitives.scalar import ScalarOp
from axfuse.graph.tensor import Tensor, with_inputs
from axfuse.graph.walk import in_order


def deep_copy(root: Tensor, memo: dict[int, Any]) -> Tensor:
    """`root` on new variables. What reads no variable never changes, and is shared."""
    for node in in_order([root]):
        if id(node) in memo:
            continue
        if isinstance(node, Variable):
            contents = Contents(node.numpy(), path=node.op.contents.path)
            memo[id(node)] = Variable(replace(node.op, contents=contents), (), node.axes, node.dtype, node.origin)
        else:
            memo[id(node)] = with_inputs(node, [memo[id(source)] for source in node.inputs])
    memo.setdefault(id(memo), []).append(root)  # as `copy` does, so that no id in the memo is used again
    return memo[id(root)]


def _reduce_scalar_op(op: ScalarOp) -> Any:
    """The compiler knows a row of the table by its identity, so a pickle holds only its name."""
    for name, row in vars(scalar).items():
        if row is op:
            return _scalar_op, (name,)
    return op.__reduce_ex__(2)


def _scalar_op(name: str) -> ScalarOp:
    return getattr(scalar, name)


def _reduce_form(form: Index | Length) -> Any:
    """An atom holds itself, also in a set, which cannot be filled before the atom has its key."""
    slots = [name for kind in type(form).__mro__ for name in getattr(kind, "__slots__", ())]
    state = {name: getattr(form, name) for name in slots if hasattr(form, name)}
    if isinstance(form, Atom) or any(atom is form for atom, _ in form.terms):
        del state["terms"]
    own = [name for name in ("variables", "unknowns") if any(member is form for member in state.get(name, ()))]
    return _form, (type(form), state | {name: state[name] - {form} for name in own}, own)


def _form(kind: Any, state: dict[str, Any], own: list[str]) -> Any:
    form = kind.__new__(kind)
    for name, value in ({"terms": (((form,) if isinstance(form, Atom) else form, 1),)} | state).items():
        setattr(form, name, value)
    for name in own:
        setattr(form, name, state[name] | {form})
    return form


def _register_forms(kind: Any) -> None:
    copyreg.pickle(kind, _reduce_form)
    for subclass in kind.__subclasses__():
        _register_forms(subclass)


copyreg.pickle(ScalarOp, _reduce_scalar_op)
_register_forms(Index)
_register_forms(Length)
_register_forms(Measured)
