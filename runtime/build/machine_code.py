"""Intel's CPU runtime keeps a program's bitcode beside its machine code, in an ELF file.

It parses all of that twice at each load and holds on to it, though it runs only the machine code.
"""

from __future__ import annotations

from struct import Struct

_HEADER = Struct("<4s36xQ12xHH")  # the magic, where the section table starts, its length, and the section of names
_SECTION = Struct("<I20sQQ24s")  # where its name starts, its type and flags, its place and size, and the rest
_BITCODE, _MACHINE_CODE = b".ocl.ir", b".ocl.obj"
_EMPTY_MODULE = b"BC\xc0\xde\x21\x0c\0\0\1\0\0\0\0\0\0\0"  # LLVM's magic, and a module block that ends at once


def without_bitcode(binary: bytes) -> bytes:
    """A binary of another form stays as it is."""
    if not binary.startswith(b"\x7fELF\2\1"):
        return binary
    _, table, count, of_names = _HEADER.unpack_from(binary)
    position = table + count * _SECTION.size
    sections = list(_SECTION.iter_unpack(binary[table:position]))
    contents = [binary[start : start + size] for _, _, start, size, _ in sections]
    names = [contents[of_names][name:].partition(b"\0")[0] for name, *_ in sections]
    if _BITCODE not in names or _MACHINE_CODE not in names:
        return binary
    contents[names.index(_BITCODE)] = _EMPTY_MODULE
    rows = []
    for (name, kind, _, _, rest), data in zip(sections, contents):
        rows.append(_SECTION.pack(name, kind, position, len(data), rest))
        position += len(data)
    return b"".join([binary[:table], *rows, *contents])
