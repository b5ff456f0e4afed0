"""Inline PTX as OpenCL C. An operand is its bits in a `ulong`, and most instructions are calls into machine.c."""

import re
from pathlib import Path

MACHINE = Path(__file__).with_name("machine.c")
FUNCTIONS = re.findall(r"(?m)^void (\w+)\(u64 \*r\)", MACHINE.read_text())

_TYPES = ["f16", "bf16", "tf32", "u8", "s8"]
_FIELDS = ["global_address", "global_stride", "global_dim", "box_dim", "element_stride"]
_FIELDS += ["rank", "elemtype", "swizzle_mode"]
# Everything happens at once here, so nothing has to be waited for or ordered.
_IDLE = re.compile(r"fence|setmaxnreg|createpolicy|prefetch|(wgmma|cp\.async(\.bulk)?)\.(fence|commit|wait)")
# Each with its function, and how many of its operands are results
_CALLS = {
    "trap": ("trap", 0),
    "bar.sync": ("barrier", 0),
    "bar.arrive": ("pass_barrier", 0),
    "bar.warp.sync": ("warp_barrier", 0),
    "shfl.sync.idx": ("shuffle_index", 1),
    "shfl.sync.bfly": ("shuffle_butterfly", 1),
    "vote.sync.ballot": ("ballot", 1),
    "stmatrix": ("store_matrices", 0),
    "cp.async.cg": ("copy_chunk", 0),
    "cp.async.ca": ("copy_chunk", 0),
    "mbarrier.init": ("make_barrier", 0),
    "mbarrier.try_wait.parity": ("await_barrier", 1),
    "tensormap.cp_fenceproxy": ("publish_map", 0),
    "cvt.f32.f16": ("widen", 1),
    "cvt.rn.f16x2": ("pair_of_float16", 1),
    "cvt.rn.bf16x2": ("pair_of_bfloat16", 1),
    "ex2.approx.ftz": ("power", 1),
    "rcp.approx.ftz": ("reciprocal", 1),
    "dp4a.u32.s32": ("dot_bytes", 1),
}
_STATEMENTS = {
    "mov": "{0} = {1};",
    "bra": "goto {0};",
    "add.u32": "{0} = (uint)({1} + {2});",
    "setp.eq.u32": "{0} = {1} == {2};",
    "setp.ne.u32": "{0} = {1} != {2};",
    "setp.lt.u32": "{0} = {1} < {2};",
    "max.NaN.f32": "{0} = as_uint(isunordered(FLOAT({1}), FLOAT({2})) ? NAN : fmax(FLOAT({1}), FLOAT({2})));",
    "min.NaN.f32": "{0} = as_uint(isunordered(FLOAT({1}), FLOAT({2})) ? NAN : fmin(FLOAT({1}), FLOAT({2})));",
    "atom.relaxed.gpu.global.add.u64": "{0} = AT(ulong, {1}), AT(ulong, {1}) += {2};",
    "atom.acq_rel.gpu.global.add.u64": "{0} = AT(ulong, {1}), AT(ulong, {1}) += {2};",
    "atom.acq_rel.gpu.global.inc.u32": "{0} = AT(uint, {1}), AT(uint, {1}) = {0} >= {2} ? 0 : {0} + 1;",
    "red.release.gpu.global.add.u64": "AT(ulong, {0}) += {1};",
}


def call(function, operands, results=()):
    """`results` are the positions of the operands that it writes."""
    taken = "".join(f" {operands[at]} = r[{at}];" for at in results)
    given = "".join(f"r[{at}] = {operand}; " for at, operand in enumerate(operands))
    # Without `volatile`, the compiler spends minutes on trying to use vectors.
    return f"{{ volatile ulong r[{len(operands) + 1}]; {given}CALL({FUNCTIONS.index(function)}, r);{taken} }}"


def as_c(text, mark):
    """Operand n is `op_<n>`. `mark` is a number that no other statement has."""
    text = re.sub(r"%(\d+)", r"op_\1", re.sub(r"//\^.*|//@", "", text)).replace("%%ctaid.x", "GROUP_ID")
    text = re.sub(r"\b(AGAIN|DONE)\b", rf"\1_{mark}", text)
    lines = []
    for statement in filter(None, (each.strip("{} ") for each in text.split(";"))):
        label, guard, name, rest = re.fullmatch(r"(\w+: ?)?(?:@(\w+) )?(\S*)(.*)", statement).groups()
        operands = re.findall(r"-?\w+", rest)
        if name == ".reg":
            line = " ".join(f"ulong {operand} = 0;" for operand in operands[1:])
        elif name == ".global":
            line = f"ulong {operands[-2]} = {operands[-1]}; {call('own_memory', [operands[-2], mark], [0])}"
        else:
            line = _instruction(name, operands, rest) if name and not _IDLE.match(name) else ";"
        lines.append(f"{label or ''}{f'if ({guard}) ' * bool(guard)}{line}")
    return " ".join(lines)


def _instruction(name, operands, rest):
    parts = name.split(".")
    if parts[0] == "mov" and len(operands) == 3:
        return "{0} = {2} & 0xffff, {1} = {2} >> 16;".format(*operands)
    if row := _row_of(_STATEMENTS, name):
        return row.format(*operands)
    if row := _row_of(_CALLS, name):
        return call(row[0], operands, range(row[1]))
    if parts[0] in ("ld", "st"):
        count = len(operands) - 1 - ("L2::cache_hint" in parts)
        results = range(3, 3 + count * (parts[0] == "ld"))
        layout = [int("shared" in parts), int(parts[-1][1:]) // 8, count]
        polls = call("let_others_run", []) * ("acquire" in parts)
        return polls + call("load" if results else "store", [*layout, *operands], results)
    if parts[0] == "ldmatrix":
        return call("load_matrices", [int("trans" in parts), *operands], range(1, 5))
    if parts[0] == "mma":
        return call("mma", [*map(_TYPES.index, parts[-3:-1]), parts[3].partition("k")[2], *operands], range(3, 7))
    if parts[0] == "wgmma":
        columns = int(re.search(r"n(\d+)k", name)[1])
        layout = [_TYPES.index(parts[-1]), columns, rest.count("{") - 1]
        return call("wgmma", [*layout, *operands], range(3, 3 + columns // 2))
    if parts[:2] == ["mbarrier", "arrive"]:
        return call("arrive", [*operands[1:], 0])
    if parts[:2] == ["tensormap", "replace"]:
        return call("set_field", [_FIELDS.index(parts[3]), operands[0], *[0, *operands[1:]][-2:]])
    if name.startswith("cp.async.bulk.tensor"):
        return call("copy_box", [parts[4][0], *operands])
    raise NotImplementedError(f"the simulator lacks {name}")


def _row_of(table, name):
    return next((row for start, row in table.items() if f"{name}.".startswith(f"{start}.")), None)
