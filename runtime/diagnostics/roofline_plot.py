"""The roofline plot, as SVG. Both scales are logarithmic."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import NamedTuple

from axfuse.runtime.diagnostics.report_text import printable, time_text

_WIDTH, _HEIGHT = 760, 480
_LEFT, _RIGHT, _TOP, _BOTTOM = 76, 736, 44, 424
_NUMBERED = 8  # the slowest kernels


class Point(NamedTuple):
    intensity: float  # FLOP for each byte
    gflops: float
    seconds: float
    kernel: int
    ops: str


class _Scale:
    """Whole decades around some values, mapped to pixels."""

    def __init__(self, values: Iterable[float], start: int, end: int) -> None:
        powers = [math.log10(value) for value in values]
        self.decades = range(math.floor(min(powers) - 0.1), math.ceil(max(powers) + 0.1) + 1)
        self._start, self._step = start, (end - start) / (len(self.decades) - 1)

    def __call__(self, value: float) -> float:
        return round(self._start + (math.log10(value) - self.decades[0]) * self._step, 1)


def plot(
    device: str,
    peak_gflops: float,
    peak_gbytes: float,
    cached_gbytes: float,
    points: Sequence[Point],
    tensor_gflops: Mapping[str, float],
) -> str:
    highest = max([peak_gflops, *tensor_gflops.values()])
    ridge = highest / peak_gbytes
    x = _Scale([peak_gflops / cached_gbytes / 2, ridge * 2, *(point.intensity for point in points)], _LEFT, _RIGHT)
    least = 10.0 ** x.decades[0]
    y = _Scale([peak_gbytes * least, highest, *(point.gflops for point in points)], _BOTTOM, _TOP)
    heading = f"{printable(device)}: {peak_gflops:,.0f} GFLOP/s, {peak_gbytes:,.1f} GB/s (dashed: in cache)"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}" font-family="sans-serif" '
        'font-size="12" text-anchor="middle"><rect width="100%" height="100%" fill="white"/>',
        f'<text x="{_WIDTH / 2}" y="26" font-size="14">{escape(heading)}</text>',
        f'<text x="{_WIDTH / 2}" y="{_BOTTOM + 40}">FLOP for each byte moved (the area of a dot is its time)</text>',
        f'<text transform="translate(18 {_HEIGHT / 2}) rotate(-90)">GFLOP/s</text>',
    ]
    for value in (10.0**decade for decade in x.decades):
        parts.append(f'<path d="M{x(value)} {_TOP}V{_BOTTOM}" stroke="#ddd"/>')
        parts.append(f'<text x="{x(value)}" y="{_BOTTOM + 18}">{value:g}</text>')
    for value in (10.0**decade for decade in y.decades):
        parts.append(f'<path d="M{_LEFT} {y(value)}H{_RIGHT}" stroke="#ddd"/>')
        parts.append(f'<text x="{_LEFT - 8}" y="{y(value) + 4}" text-anchor="end">{value:g}</text>')
    for gbytes, style in ((peak_gbytes, 'stroke-width="2"'), (cached_gbytes, 'stroke-dasharray="4"')):
        roof = f"M{_LEFT} {y(gbytes * least)}L{x(peak_gflops / gbytes)} {y(peak_gflops)}H{_RIGHT}"
        parts.append(f'<path d="{roof}" fill="none" stroke="#222" {style}/>')
    for kind, gflops in tensor_gflops.items():
        roof = f"M{x(peak_gflops / peak_gbytes)} {y(peak_gflops)}L{x(gflops / peak_gbytes)} {y(gflops)}H{_RIGHT}"
        parts.append(f'<path d="{roof}" fill="none" stroke="#222"/>')
        parts.append(f'<text x="{_RIGHT}" y="{y(gflops) - 4}" text-anchor="end">tensor cores, {kind}</text>')
    slowest = sorted(points, key=lambda point: -point.seconds)
    for rank, point in enumerate(slowest):
        across, up = x(point.intensity), y(point.gflops)
        radius = max(14 * math.sqrt(point.seconds / slowest[0].seconds), 2)
        parts.append(
            f'<circle cx="{across}" cy="{up}" r="{radius:.1f}" fill="#3b6fb6" fill-opacity="0.45">'
            f"<title>kernel {point.kernel}: {escape(point.ops)}; {time_text(point.seconds)}</title></circle>"
        )
        if rank < _NUMBERED:
            parts.append(f'<text x="{across}" y="{up + radius + 12:.1f}" font-size="10">{point.kernel}</text>')
    return "\n".join([*parts, "</svg>\n"])
