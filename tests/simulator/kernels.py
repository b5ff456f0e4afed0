"""Kernels for NVIDIA as ones for PoCL. The first work-item hands the body to machine.c, and the others do nothing."""

import re
import subprocess
import zlib

from simulator.instructions import as_c, call

BASE = 0x200 << 32  # where machine.c keeps its state and its local memory

_VECTORS = [f"xmm{n}" for n in range(32)] + [f"k{n}" for n in range(1, 8)]
_CLOBBERED = ", ".join(f'"{x}"' for x in ["rcx", "rdx", "rsi", "r8", "r9", "r10", "r11", *_VECTORS, "cc", "memory"])
# OpenCL C has no pointers to functions.
_PRELUDE = f"""#define AT(type, address) (*(global volatile type *)(address))
__attribute__((noinline)) void CALL(ulong number, volatile ulong *operands) {{
    ulong function = AT(ulong, {BASE + 16}UL + 8 * number);
    __asm volatile("mov %%rsp, %%rsi; sub $128, %%rsp; and $-16, %%rsp; push %%rsi; push %%rsi; call *%0; pop %%rsp"
        : "+a"(function), "+D"(operands) :: {_CLOBBERED});
}}
#define FLOAT(bits) as_float((uint)(bits))
#define LOCAL_ID AT(uint, {BASE}UL)
#define GROUP_ID AT(uint, {BASE + 4}UL)
"""
_STRING = r'"(?:[^"\\]|\\.)*"'
_KERNEL = re.compile(r"__attribute__\(\(reqd_work_group_size\((\d+), 1, 1\)\)\)\s*kernel void (\w+)\(([^)]*)\) \{")
_LOCAL = re.compile(r"(?m)^ *(local \w+|global void \*local) (\w[^=;(]*);$")
_TO_BITS = {"f": "as_uint((float)({}))", "r": "(uint)({})", "h": "(ushort)({})", "l": "(ulong)({})"}


def simulated(text):
    text = subprocess.run(["cpp", "-P", "-undef", "-w"], input=text, capture_output=True, text=True, check=True).stdout
    before, *parts = _KERNEL.split(_without_assembly(text))
    kernels = [_kernel(*parts[at : at + 4]) for at in range(0, len(parts), 4)]
    return "\n".join([_PRELUDE, before, *kernels])


def _closing(text, start):
    """The position of the bracket that ends what began just before `start`."""
    depth = 1
    for token in re.compile(rf"{_STRING}|[()]").finditer(text, start):
        if not (depth := depth + {"(": 1, ")": -1}.get(token[0], 0)):
            return token.start()


def _without_assembly(text):
    pieces, done = [], 0
    for mark, start in enumerate(re.finditer(r"\basm(?: volatile)?\(", text), zlib.crc32(text.encode()) << 20):
        end = _closing(text, start.end())
        pieces += [text[done : start.start()], _statement(text[start.end() : end], mark)]
        done = end + 1
    return "".join([*pieces, text[done:]])


def _statement(assembly, mark):
    strings = re.match(rf"(?:\s*{_STRING})+", assembly)[0]
    given, taken = [], []
    for number, operand in enumerate(re.compile(r'"([=+]?)([frhl])"\(').finditer(assembly, len(strings))):
        (use, kind), value = operand.groups(), assembly[operand.end() : _closing(assembly, operand.end())]
        given.append(f"ulong op_{number} = {0 if use == '=' else _TO_BITS[kind].format(value)};")
        taken += [f"{value} = {f'FLOAT(op_{number})' if kind == 'f' else f'op_{number}'};"] * bool(use)
    instructions = as_c("".join(each[1:-1] for each in re.findall(_STRING, strings)), mark)
    return f"do {{ {' '.join(given)} {{ {instructions} }} {' '.join(taken)} }} while (0)"


def _kernel(size, name, parameters, rest):
    """`rest` is the body, and whatever comes before the next kernel."""
    scalars = []

    def pointers(declaration):
        kind, lines = declaration[1], []
        for variable, first, others in re.findall(r"(\w+)(\[[^]]*\])?((?:\[[^]]*\])*)", declaration[2]):
            scalars.extend([variable] * (not first))
            size = f"sizeof({kind.replace('local', '')}{first}{others})"
            lines.append(f"local_room = {size}; {call('allocate', ['local_end', 'local_room'], (0, 1))}")
            lines.append(f"{kind} (*const {variable}{'_' * (not first)}){others} = ({kind} (*){others})local_room;")
        return " ".join(lines)

    rest = _LOCAL.sub(pointers, rest)
    for scalar in scalars:
        rest = re.sub(rf"\b{scalar}\b", f"(*{scalar}_)", rest)
    for function, value in {
        "get_local_id": "(size_t)LOCAL_ID",
        "get_group_id": "(size_t)GROUP_ID",
        "get_global_id": f"((size_t)GROUP_ID * {size} + LOCAL_ID)",
        "barrier": call("barrier", [0, 0]),
    }.items():
        rest = re.sub(rf"\b{function}\([\w |]+\)", value, rest)
    each = [re.fullmatch(r"\s*(.*?)(\w+)\s*", parameter).groups() for parameter in parameters.split(",")]
    taken = (f"{kind}{own} = ({kind})all_given[{n}];" for n, (kind, own) in enumerate(each))
    launch = call("launch", ["body", "(ulong)all_given", "get_num_groups(0)", size])
    return f"""__attribute__((noinline, used, visibility("hidden"))) void {name}_body(const ulong *all_given);
kernel void {name}({parameters}) {{
    if (get_global_id(0)) return;
    const ulong all_given[] = {{{", ".join(f"(ulong){own}" for _, own in each)}}};
    ulong body;
    __asm("lea {name}_body(%%rip), %0" : "=r"(body));
    {launch}
    if (!body) {name}_body((const ulong *)AT(ulong, 8));  // or else PoCL would drop it
}}
void {name}_body(const ulong *all_given) {{
    ulong local_end = 0, local_room;
    {" ".join(taken)}{rest}"""
