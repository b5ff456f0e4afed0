"""What passes/rewrites/survey_masks.py found out about a tile of scores."""

from __future__ import annotations

from axfuse.codegen.attention.description import ScoresKernel
from axfuse.codegen.emit.block import Block
from axfuse.codegen.emit.kernel import Writer
from axfuse.graph.index import counter
from axfuse.graph.lengths import Size
from axfuse.passes.lowered.values import Apply, Value
from axfuse.passes.rewrites.survey_masks import CELL, SURVEYED, Cell


class Survey:
    """`score` holds anywhere, and `plain_score` in a tile that is plain."""

    def __init__(self, score: Value) -> None:
        self.made = isinstance(score, Apply) and score.op is SURVEYED
        *self._findings, self.plain_score, self.score = score.operands if self.made else (score, score)

    def skip_if_hidden(self, kernel: ScoresKernel, first_row: str, rows: int, first_key: str, keys: int) -> str:
        """Leaves this turn of a loop over the keys. A whole work-group does the same."""
        if not self.made:
            return ""
        declared = f"const {kernel.writer.index_type} tile_row = {first_row}, tile_key = {first_key};"
        return "\n".join([declared, self.look_up(kernel, "tile_row", rows, "tile_key", keys), "if (hidden) continue;"])

    def look_up(self, kernel: ScoresKernel, first_row: str, rows: int, first_key: str, keys: int) -> str:
        """Declares `hidden` and `plain` for the tile of that size that starts at those C variables."""
        writer, position, lengths = kernel.writer, kernel.position, kernel.lengths
        lines = [f"bool hidden = {int(self.made)}, plain = 1;"]
        if not self.made:
            return lines[0]
        block = Block(writer, position(m=counter("m", lengths["m"]), key=counter("key", lengths["key"])))
        *tame, cell = (block.value(finding).text for finding in self._findings)
        lines += _each_cell("m", first_row, rows, lengths["m"], writer)
        lines += _each_cell("key", first_key, keys, lengths["key"], writer)
        skippable = " & ".join([f"({cell} == {Cell.HIDDEN:d})", *dict.fromkeys(tame)])
        lines += [str(block), f"hidden &= {skippable};", f"plain &= {cell} == {Cell.PLAIN:d};", "}", "}"]
        return "\n".join(lines)


def _each_cell(name: str, first: str, span: int, length: Size, writer: Writer) -> list[str]:
    """Opens a loop that puts `name` in each cell of a tile. It ends at the tile's last place, maybe in one more."""
    kind, last = writer.index_type, writer.size(length - 1)
    return [
        "#pragma unroll",
        f"for (int {name}_step = 0; {name}_step < {span + CELL - 1}; {name}_step += {CELL}) {{",
        f"const {kind} {name} = min({first} + min({name}_step, {span - 1}), ({kind}){last});",
    ]
