"""Values as C statements. This is what the templates' load and store hooks expand to."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from axfuse.codegen.emit.blends import blended, fixed_part, padded_read
from axfuse.codegen.emit.c_types import Term, component, literal, memory_type, register_type, vector
from axfuse.codegen.emit.functions import faster_form
from axfuse.codegen.emit.halves import SAME_IN_HALF, in_half, is_half
from axfuse.codegen.emit.kernel import Writer
from axfuse.codegen.emit.lookups import looked_up
from axfuse.codegen.emit.reach import reach_of
from axfuse.graph.dtypes import BOOL, FLOAT16, FLOAT64, HALVES, INT32, INT64, DType, is_float
from axfuse.graph.index import Division, Guard, Index, IndexLike, Remainder, Var, as_index, counter, needed
from axfuse.graph.lengths import Size, ceil_div, greatest, surely_at_least, typical
from axfuse.graph.primitives import scalar
from axfuse.graph.primitives.leaves import Placeholder
from axfuse.graph.tensor import Tensor
from axfuse.passes.lowered.values import (
    Apply,
    Blend,
    Cases,
    Choose,
    Entry,
    Literal,
    Lookup,
    Passed,
    Position,
    Read,
    Store,
    Value,
    reads,
    walk,
)
from axfuse.passes.target import HOST_ALIGNMENT


class Across(NamedTuple):
    """This block is copy `step` of `variable.size`, so that reads may be transposed in registers."""

    variable: Var
    step: int


def lane_of(width: int) -> Index:
    """The position within a vector."""
    return counter("lane", width)


def whole_vectors(guard: Guard, width: int) -> Guard:
    """`guard` without the lane in it, if every lane of a vector has the same fate."""
    lane = lane_of(width)
    if isinstance(lane, Var) and guard.position.stride(lane) == 1:
        first = guard.position - lane
        if first.is_multiple_of(width) and as_index(guard.length).is_multiple_of(width):
            return Guard(first, guard.length)
    return guard


class Block:
    """Straight-line code for the loop position `at`, whose forms use `lane_of(width)` where they are vectors."""

    def __init__(
        self,
        writer: Writer,
        at: Mapping[Index, IndexLike] | None = None,
        width: int = 1,
        known: Mapping[Value, Term] | None = None,
    ) -> None:
        self.writer, self.at, self.width = writer, dict(at or {}), width
        self.lane = lane_of(width)
        self.lines: list[str] = []
        self.across: Across | None = None
        self._terms = dict(known or {})
        self._named: dict[tuple[str, str], str] = {}
        self._chosen: dict[object, Term] = {}
        self._bits: dict[tuple[str, DType], str] = {}  # of the values that have been rounded to a half type

    def __str__(self) -> str:
        return "\n".join(self.lines)

    def moved(self, at: Mapping[Index, IndexLike], known: Mapping[Value, Term] | None = None) -> Block:
        """A block at another position, which adds to these lines. Equal expressions are still computed once."""
        other = copy.copy(self)
        other.at, other._terms = dict(at), dict(known or {})
        return other

    def let(self, c_type: str, expression: str, stem: str = "v") -> str:
        if (c_type, expression) not in self._named:
            self._named[c_type, expression] = name = self.writer.fresh(stem)
            self.lines.append(f"const {c_type} {name} = {expression};")
        return self._named[c_type, expression]

    # Indices

    def place(self, form: Index) -> Index:
        form = form.substitute(self.at)
        return form.substitute({self.across.variable: self.across.step}) if self.across else form

    def index(self, form: IndexLike) -> str:
        """A form over C variables, as an expression."""
        form = as_index(form)
        self.writer.reaches(reach_of(form))
        terms: list[tuple[Index | None, Size]] = [*sorted(form.terms, key=lambda term: -abs(typical(term[1])))]
        terms += [(None, form.constant)] * bool(form.constant or not terms)
        text = "".join(self._term(atom, coefficient) for atom, coefficient in terms)
        return text[3:] if text[1] == "+" else "-" + text[3:]

    def wide_index(self, form: Index) -> str:
        """In 64 bits throughout. A compiler then sees that neighbouring elements lie a constant apart."""
        self.writer.reaches(reach_of(form))
        terms = sorted(form.terms, key=lambda term: -abs(typical(term[1])))
        products = [f"(long){self._atom(atom)} * {self.writer.size(factor)}" for atom, factor in terms]
        fixed = fixed_part(form)
        return " + ".join([f"(long){self.writer.size(form.constant - fixed)}", *products, str(fixed)])

    def _term(self, atom: Index | None, coefficient: Size) -> str:
        negative = isinstance(coefficient, int) and coefficient < 0
        factor = self.writer.size(-coefficient if negative else coefficient)
        text = factor if atom is None else self._atom(atom) + f" * {factor}" * (factor != "1")
        return f" {'-' if negative else '+'} {text}"

    def _atom(self, atom: Index) -> str:
        if isinstance(atom, Var):
            return atom.name
        assert isinstance(atom, Division)
        writer, kind, divisor, low = self.writer, self.writer.index_type, atom.divisor, atom.operand.low
        # C rounds towards zero, so a numerator that may be negative is lifted by whole multiples first.
        lift = ceil_div(reach_of(atom.operand) if isinstance(low, float) else greatest(-low, 0), divisor)
        numerator = f"(u{kind})({self.index(atom.operand + lift * divisor)})"
        quotient = writer.quotient(numerator, divisor)
        if not isinstance(atom, Remainder):
            return self.let(kind, f"({kind})({quotient}) - {writer.size(lift)}" if lift else quotient, "j")
        if isinstance(divisor, int):
            return self.let(kind, f"{numerator} % {divisor}", "j")
        return self.let(kind, f"{numerator} - {self.let(kind, quotient, 'j')} * {writer.size(divisor)}", "j")

    def condition(self, guards: Iterable[Guard]) -> str:
        kept: list[Guard] = []
        for guard in needed(guards):
            if not any(other.implies(guard) for other in kept):
                kept = [*(other for other in kept if not guard.implies(other)), guard]
        tests = []
        for position, length in kept:
            text = self.index(position)
            text = text if surely_at_least(position.low, 0) else f"(u{self.writer.index_type})({text})"
            tests.append(f"{text} < {self.writer.size(length)}")
        return " && ".join(tests) or "1"

    def guards(self, guards: Iterable[Guard]) -> tuple[Guard, ...]:
        return needed(whole_vectors(Guard(self.place(position), length), self.width) for position, length in guards)

    def varies(self, form: Index) -> bool:
        return self.lane in form.variables

    def at_lane(self, form: Index, lane: int) -> Index:
        return form.substitute({self.lane: lane})

    def is_run(self, offset: Index) -> bool:
        """Whether the lanes lie side by side."""
        return isinstance(self.lane, Var) and offset.stride(self.lane) == 1

    # Values

    def value(self, value: Value) -> Term:
        if value not in self._terms:
            self.writer.uses_double |= value.dtype == FLOAT64
            self._terms[value] = self._compute(value)
        return self._terms[value]

    def widened(self, value: Value, width: int) -> str:
        return _widen(self.value(value), value.dtype, width)

    def _define(self, dtype: DType, width: int, expression: str, rounded: bool = False) -> Term:
        name = expression if (expression, dtype) in self._bits else self.let(register_type(dtype, width), expression)
        return Term(name, width, rounded and dtype == FLOAT16)

    def _compute(self, value: Value) -> Term:
        if isinstance(value, Literal):
            return Term(literal(value.number, value.dtype), 1, value.dtype == FLOAT16 and is_half(value.number))
        if isinstance(value, Passed):
            return Term(f"as_{register_type(value.dtype)}(number{value.place})")
        if isinstance(value, Read):
            return self._read(value)
        if isinstance(value, Apply):
            return self._apply(value)
        if isinstance(value, Blend):
            return self._blend(value)
        if isinstance(value, Choose):
            return self._choose(value)
        if isinstance(value, Lookup):
            return looked_up(self, value)
        if isinstance(value, Entry):
            return self._entry(value)
        if isinstance(value, Cases):
            return self.value(value.operands[typical(self.place(value.which).constant)])
        assert isinstance(value, Position), value
        form, kind = self.place(value.form), self.writer.index_type
        width = self.width if self.varies(form) else 1
        if width > 1 and (stride := form.stride(self.lane)):
            self.index(form)  # for its range
            steps = ", ".join(self.writer.size(lane * stride) for lane in range(width))
            text = f"({kind}{width})({steps}) + ({kind})({self.index(self.at_lane(form, 0))})"
        else:
            text = f"({vector(kind, width)})({', '.join(self.index(self.at_lane(form, n)) for n in range(width))})"
        return self._define(value.dtype, width, self._cast(text, INT32 if kind == "int" else INT64, value.dtype, width))

    def _apply(self, value: Apply) -> Term:
        width = max([self.value(operand).width for operand in value.operands])
        texts = [self.widened(operand, width) for operand in value.operands]
        op, dtype, operand_type = value.op, value.dtype, value.operands[-1].dtype
        if op is scalar.CAST:
            return self._define(dtype, width, self._cast(texts[0], operand_type, dtype, width), rounded=True)
        halves = self.writer.target.half_arithmetic and all(self.value(operand).is_half for operand in value.operands)
        if halves and op in SAME_IN_HALF:
            return self._define(dtype, width, in_half(op, texts, width), rounded=True)
        if op in (scalar.WHERE, scalar.KEEP):
            mask = f"convert_long{width}({texts[0]})" if width > 1 and dtype.itemsize == 8 else texts[0]
            otherwise = texts[2] if op is scalar.WHERE else f"({register_type(dtype, width)})0"
            return self._define(dtype, width, f"{mask} ? {texts[1]} : {otherwise}")
        text = faster_form(self.writer, value, self.expression(op, texts, operand_type, width), texts, width)
        if op.compares:
            text = f"convert_int{width}({text})" if width > 1 and operand_type.itemsize == 8 else text
        elif dtype != BOOL and not (op.exact and is_float(dtype)):
            text = self._rounded(text, dtype, width)
        return self._define(dtype, width, text, rounded=not op.exact)

    def expression(self, op: scalar.ScalarOp, operands: list[str], dtype: DType, width: int) -> str:
        extreme = op in (scalar.MAXIMUM, scalar.MINIMUM) and register_type(dtype) == "float"
        if extreme and self.writer.target.cuda_capability >= 80:
            return f"{self.writer.helper(f'{op.name}_x', width)}({', '.join(operands)})"
        return scalar_expression(op, operands, dtype, width)

    def _cast(self, text: str, source: DType, dtype: DType, width: int) -> str:
        register = register_type(dtype, width)
        if dtype == BOOL:
            test = f"({text}) != ({register_type(source, width)})0"
            return f"convert_int{width}({test})" if width > 1 else test
        if source == BOOL:
            return f"convert_{register}({'-' * (width > 1)}{text})"
        saturates = is_float(source) and not is_float(dtype)
        if saturates and dtype.kind == "u" and dtype.itemsize >= 4:  # Intel's runtime makes 2**31 of a NaN
            text = f"fmax({text}, ({register_type(source, width)})0)"
        elif saturates and 8 in (source.itemsize, dtype.itemsize):  # NVIDIA makes the least integer of it
            text = f"isnan({text}) ? ({register_type(source, width)})0 : {text}"
        if register != register_type(source, width):
            text = f"convert_{register}{'_sat' * saturates}({text})"
        return self._rounded(text, dtype, width)

    def _rounded(self, text: str, dtype: DType, width: int) -> str:
        """`text` as it would be after a trip through memory, so that fusing changes no bit."""
        if dtype.itemsize >= 4:
            return text
        if dtype.kind == "u":  # compilers would pack the lanes and unpack them again
            return f"({text}) & {256**dtype.itemsize - 1}"
        if dtype.kind == "i":
            half = 256**dtype.itemsize // 2
            return f"((({text}) & {2 * half - 1}) ^ {half}) - {half}"
        if dtype not in HALVES:
            return self.from_memory(self.to_memory(text, dtype, width), dtype, width)
        bits = self.let(memory_type(dtype, width), self.to_memory(text, dtype, width))
        name = self.let(register_type(dtype, width), self.from_memory(bits, dtype, width))
        self._bits[name, dtype] = bits
        return name

    def from_words(self, words: str, dtype: DType, width: int) -> str:
        """The value of elements that were loaded as whole words."""
        return self.from_memory(f"as_{memory_type(dtype, width)}({words})", dtype, width)

    def from_memory(self, text: str, dtype: DType, width: int) -> str:
        if dtype in HALVES:
            return f"{self.writer.helper(f'from_{dtype}_x', width)}({text})"
        text = f"convert_{vector('int', width)}({text})" if dtype.itemsize < 4 else text
        return f"{text} != 0" if dtype == BOOL else text

    def to_memory(self, text: str, dtype: DType, width: int) -> str:
        if dtype in HALVES:
            return self._bits.get((text, dtype)) or f"{self.writer.helper(f'to_{dtype}_x', width)}({text})"
        text = f"{text} & 1" if dtype == BOOL else text
        return f"convert_{memory_type(dtype, width)}({text})" if dtype.itemsize < 4 else text

    # Memory

    def _is_aligned(self, offset: Index, width: int) -> bool:
        """GPUs move a vector at once only through a vector pointer. A CPU may be given unaligned host memory."""
        return self.writer.target.has.aligned_vectors and offset.is_multiple_of(width)

    def address(self, tensor: Tensor, offset: Index, written: bool = False) -> str:
        """A GPU adds a constant as part of the access, but its compiler does not look for one in a 32-bit index."""
        name, constant = self.writer.buffer(tensor, written), fixed_part(offset)
        if self.writer.target.has.work_groups and offset.terms and constant:
            return f"{name} + ({self.index(offset - constant)}) + ({self.index(constant)})"
        return f"{name} + ({self.index(offset)})"

    def load(self, tensor: Tensor, offset: Index, width: int = 1, once: bool = False) -> str:
        """`width` adjacent elements, as they are in memory. `once` is for NVIDIA's GPUs: see `load_once_x`."""
        if width == 1 and not self.writer.target.has.work_groups:
            return f"{self.writer.buffer(tensor)}[{self.index(offset)}]"
        address, kind, size = (
            self.address(tensor, offset),
            memory_type(tensor.dtype, width),
            width * tensor.dtype.itemsize,
        )
        callers = self.writer.target.has.host_arrays and isinstance(tensor.op, Placeholder)
        if width > 1 and (not self._is_aligned(offset, width) or (callers and size > HOST_ALIGNMENT)):
            return f"{self.writer.unaligned('load', tensor.dtype, width)}(0, {address})"
        if once and size in (4, 8, 16):
            return f"as_{kind}({self.writer.helper('load_once_x', size // 4)}({address}))"
        if self.writer.target.cuda_capability and width > 4 and size <= 16:  # its compiler loads four lanes at a time
            return f"as_{kind}(*(global const {vector('uint', size // 4)} *)({address}))"
        return f"*(global const {kind} *)({address})"

    def _read(self, read: Read) -> Term:
        tensor, dtype, offset = read.tensor, read.dtype, self.place(read.index[0])
        width = self.width if self.varies(offset) else 1
        if width == 1 or self.is_run(offset):
            text = self.load(tensor, self.at_lane(offset, 0), width)
        else:
            lanes = [self._element(read, offset, lane) for lane in range(width)]
            text = f"({memory_type(dtype, width)})({', '.join(lanes)})"
        return self._define(dtype, width, self.from_memory(text, dtype, width), rounded=True)

    def _entry(self, value: Entry) -> Term:
        code, (table,) = self.value(value.operands[0]), reads(value.operands[1:])
        find, start = self.writer.helper("entry_x", code.width), self.writer.buffer(table.tensor)
        text = f"{find}((global const uchar *){start}, {code.text})"
        return self._define(value.dtype, code.width, self._rounded(text, value.dtype, code.width))

    def _element(self, read: Read, offset: Index, lane: int) -> str:
        if self.across and read.index[0].substitute(self.at).stride(self.across.variable) == 1:
            size, step = self.across.variable.typical, self.across.step
            row = self.load(read.tensor, self.at_lane(offset, lane) - step, size)
            return component(self.let(memory_type(read.dtype, size), row), size, step)
        return self.load(read.tensor, self.at_lane(offset, lane))

    def store(self, store: Store) -> None:
        guards = self.guards(store.guards)
        assert not any(self.varies(guard.position) for guard in guards)
        if any(guard.never for guard in guards):
            self.writer.buffer(store.tensor, written=True)
            return
        block = self.branch() if guards else self
        block._put(store.tensor, self.place(store.index[0]), store.value)
        if guards:
            self.lines += [f"if ({self.condition(guards)}) {{", *block.lines, "}"]

    def _put(self, tensor: Tensor, offset: Index, value: Value) -> None:
        width = self.width if self.varies(offset) else 1
        self.write(tensor, offset, self.to_memory(self.widened(value, width), tensor.dtype, width), width)

    def write(self, tensor: Tensor, offset: Index, text: str, width: int) -> None:
        """`text` has the type that `tensor` has in memory."""
        name, dtype, first = self.writer.buffer(tensor, written=True), tensor.dtype, self.at_lane(offset, 0)
        if width == 1:
            self.lines.append(f"{name}[{self.index(first)}] = {text};")
        elif not self.is_run(offset):
            text = self.let(memory_type(dtype, width), text)
            for lane in range(width):
                self.lines.append(f"{name}[{self.index(self.at_lane(offset, lane))}] = {component(text, width, lane)};")
        elif self._is_aligned(first, width):
            self.lines.append(f"*(global {memory_type(dtype, width)} *)({self.address(tensor, first, True)}) = {text};")
        else:
            store = self.writer.unaligned("store", dtype, width)
            self.lines.append(f"{store}({text}, 0, {self.address(tensor, first, True)});")

    # Branches

    def branch(self) -> Block:
        at = {variable: self.place(variable) for variable in self.at}
        branch = Block(self.writer, at, self.width, self._terms)
        branch._named, branch._chosen = dict(self._named), dict(self._chosen)
        return branch

    def either(self, dtype: DType, test: str, *sides: tuple[Block, Term]) -> Term:
        (inside, then), (outside, otherwise) = sides
        width, name = max(then.width, otherwise.width), self.writer.fresh("v")
        kind, texts = register_type(dtype, width), [_widen(term, dtype, width) for term in (then, otherwise)]
        if outside.lines:
            self.lines += [f"{kind} {name};", f"if ({test}) {{", *inside.lines, f"{name} = {texts[0]};"]
            self.lines += ["} else {", *outside.lines, f"{name} = {texts[1]};", "}"]
        else:
            self.lines += [f"{kind} {name} = {texts[1]};", f"if ({test}) {{", *inside.lines]
            self.lines += [f"{name} = {texts[0]};", "}"]
        return Term(name, width)

    def _blend(self, value: Blend) -> Term:
        guards, (inside, outside) = self.guards(value.guards), value.operands
        if any(guard.never for guard in guards):
            return self.value(outside)
        guards = tuple(guard for guard in guards if not self._assumes(guard))
        if isinstance(inside, Read):
            text, width = padded_read(self, inside, outside, guards)
        elif guards:
            text, width = blended(self, value, guards)
        else:
            return self.value(inside)
        return self._define(value.dtype, width, text)

    def _assumes(self, guard: Guard) -> bool:
        """Making two open lengths one can hide that a window stays inside. It then does however its steps round."""
        position, length = guard
        if isinstance(position.high, float) or not position.terms or not surely_at_least(position.low, 0):
            return False
        room, step = length - position.high, max(abs(typical(factor)) for _, factor in position.terms)
        return typical(room) >= max(step, 2) and self.writer.assume(room, 1)

    def _choose(self, value: Choose) -> Term:
        guards, (inside, outside) = self.guards(value.guards), value.operands
        if not guards or any(guard.never for guard in guards):
            return self.value(outside if guards else inside)
        mixed = [guard for guard in guards if self.varies(guard.position)]
        if mixed and (self.writer.target.has.predication or any(g.position.stride(self.lane) is None for g in mixed)):
            return self.lane_by_lane(value)
        # A guard that is linear in the lane holds for all lanes if it does for the first and the last.
        ends = [Guard(self.at_lane(g.position, n), g.length) for g in guards for n in (0, self.width - 1)]
        test = self.condition(ends)
        key = (value, *(self.place(form) for each in walk([value]) for form in each.forms))
        if key not in self._chosen:
            then, otherwise = self.branch(), self.branch()
            rest = otherwise._not_all_inside(value, guards) if mixed else otherwise.value(outside)
            self._chosen[key] = self.either(value.dtype, test, (then, then.value(inside)), (otherwise, rest))
        return self._chosen[key]

    def _not_all_inside(self, value: Choose, guards: Iterable[Guard]) -> Term:
        """Only a vector that lies across an edge is taken apart."""
        touched = []
        for position, length in guards:
            span = (position.stride(self.lane) or 0) * (self.width - 1)
            highest = self.at_lane(position, 0) + greatest(span, 0)
            touched.append(Guard(highest, length + greatest(span, -span)))
        across, beyond = self.branch(), self.branch()
        test = self.condition(touched)
        if test == "1":
            return self.lane_by_lane(value)
        sides = (across, across.lane_by_lane(value)), (beyond, beyond.value(value.operands[1]))
        return self.either(value.dtype, test, *sides)

    def lane_by_lane(self, value: Value) -> Term:
        single = Block(self.writer, self.branch().at)
        term, lanes = single.value(value), self.writer.fresh("lanes")
        self.lines.append(f"{register_type(value.dtype)} {lanes}[{self.width}];")
        if self.writer.target.has.predication:
            self.lines.append("#pragma unroll")
        elif not is_float(value.dtype) and "hangs_on_integer_lanes" in self.writer.target.quirks:
            self.lines.append("#pragma unroll 1")
        self.lines += [f"for (int lane = 0; lane < {self.width}; lane++) {{", *single.lines]
        self.lines += [f"{lanes}[lane] = {'-' * (value.dtype == BOOL)}{term.text};", "}"]
        return self._define(value.dtype, self.width, f"vload{self.width}(0, {lanes})")

    def fault(self, node: Tensor, position: str) -> str:
        return f"vstore2((long2)(1, {position}), 0, {self.writer.fault_slot(node)});"


def scalar_expression(op: scalar.ScalarOp, operands: list[str], dtype: DType, width: int) -> str:
    template = op.c if is_float(dtype) or op.c_integer is None else op.c_integer
    types = {"T": register_type(dtype, width), "U": vector("uint", width), "L": vector("ulong", width)}
    return template.format(*operands, **types, f="" if dtype == FLOAT64 else "f")


def _widen(term: Term, dtype: DType, width: int) -> str:
    if term.width == width:
        return term.text
    return f"(({register_type(dtype, width)})({'-' * (dtype == BOOL)}{term.text}))"
