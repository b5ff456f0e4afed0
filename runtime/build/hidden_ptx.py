"""NVIDIA's driver compiles source for plain `sm_90`, which lacks Hopper's own instructions. It takes PTX for `sm_90a`.

So kernels hold those instructions as comments, which come through to the PTX and are uncovered there.
"""

from __future__ import annotations

import re

HIDDEN = "//@"
_DIRECTIVE = re.compile(rb"//\^(.*)")  # belongs between a kernel's parameters and its body


def uncovered(ptx: bytes) -> bytes:
    ptx = re.sub(rb"\.target sm_90\b", b".target sm_90a", ptx).replace(HIDDEN.encode(), b"")
    return b"".join(map(_with_directives, re.split(rb"(?=\.entry )", ptx)))


def _with_directives(kernel: bytes) -> bytes:
    directives = b"".join(b"\n" + directive for directive in _DIRECTIVE.findall(kernel))
    return kernel.replace(b"\n{", directives + b"\n{", 1)
