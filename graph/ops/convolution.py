"""Convolution contracts a window view of the data with the filter. Its transpose folds a contraction back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from axfuse.graph.axes import Axes, Axis, AxisNames, Requirement, as_names, require
from axfuse.graph.errors import AxisError
from axfuse.graph.lengths import Size
from axfuse.graph.ops.windows import Padding, PerAxis, Window, make_windows, per_axis, positive, slide, tap_axes
from axfuse.graph.primitives.contraction import contract_by_name
from axfuse.graph.primitives.views import broadcast, fold_by_name, merge, positions, rename, split, view_by_name
from axfuse.graph.tensor import Tensor, check_tensors


def conv(
    x: Tensor,
    w: Tensor,
    over: AxisNames | None,
    window: Mapping[str, str],
    stride: PerAxis = 1,
    pad: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    cover_all: bool = False,
) -> Tensor:
    """The cross-correlation of `x` with the filter `w`, summed over the channel axis `over`.

    `window` maps each sliding axis of `x` to its axis of `w`. The result has the order of `x`, with the filter's
    remaining axes where `over` stood. With `groups`, the filter's `over` axis is that many times shorter.
    `cover_all` rounds the result's lengths up. `over=()` is for data without channels.
    """
    x, w, over = _with_channel(x, w, over)
    over, outputs = check_filter(x, w, over, window, groups, "convolve")
    windows = make_windows({name: w.axes[tap].extent for name, tap in window.items()}, stride, pad, dilation)
    steps, fits = slide(x.axes, windows, cover_all)
    require(fits)
    per_group = w.axes[over].extent
    message = (
        f'cannot convolve {x.axes} with {w.axes}: "{over}" has length {{left}} in the data, but the filter '
        f"covers {{right}}{f' in {groups} groups' if groups > 1 else ''}. The filter was made at {w.origin}."
    )
    fits.append(Requirement(x.axes[over].extent, per_group * groups, message))

    taps, group = _inner_axes(x, w, windows, groups)
    w = rename(w, dict(zip(window.values(), taps.names)))
    if group:
        w = split(w, outputs[0].name, {group[0].name: groups, outputs[0].name: None})

    axes = Axes([*steps.resized({over: per_group}), *group, *taps])
    at = positions(axes)
    index = {each.name: each.position(at[each.name], at[tap]) for each, tap in zip(windows, taps.names)}
    index[over] = at[over] + (at[group[0].name] * per_group if group else 0)
    patches = view_by_name(x, axes, index, requirements=fits)

    place = x.axes.position(over)
    channels = Axes([*group, *(w.axes[name] for name in outputs.names)])
    y = contract_by_name(patches, w, Axes([*steps[:place], *channels, *steps[place + 1 :]]), channels.names, "convolve")
    return merge(y, channels.names, outputs[0].name) if group else y


def conv_transpose(
    x: Tensor,
    w: Tensor,
    over: AxisNames | None,
    window: Mapping[str, str],
    stride: PerAxis = 1,
    pad: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    out_size: Mapping[str, Size] | None = None,
) -> Tensor:
    """The transpose of `conv`: each element of `x` adds a copy of the filter to the result.

    `pad` is cut from the result's ends. Several lengths convolve to the same one, and `out_size` picks among them.
    With `groups`, the filter's `over` axis is as long as the data's, and its output axis that many times shorter.
    """
    x, w, over = _with_channel(x, w, over)
    over, outputs = check_filter(x, w, over, window, groups, "deconvolve")
    windows = make_windows({name: w.axes[tap].extent for name, tap in window.items()}, stride, pad, dilation)
    lengths, fits = _transposed_lengths(x.axes, windows, out_size)
    message = (
        f'cannot deconvolve {x.axes} with {w.axes}: "{over}" has length {{left}} in the data, but {{right}} in the '
        f"filter, which was made at {w.origin}."
    )
    x = view_by_name(x, x.axes, {}, requirements=[Requirement(x.axes[over].extent, w.axes[over].extent, message)])
    place = x.axes.position(over)
    steps = Axes([*x.axes[:place], *outputs, *x.axes[place + 1 :]])

    taps, group = _inner_axes(x, w, windows, groups)
    w = rename(w, dict(zip(window.values(), taps.names)))
    if group:
        x, w = (split(operand, over, {group[0].name: groups, over: None}) for operand in (x, w))
    patches = contract_by_name(x, w, Axes([*steps, *group, *taps]), [*group.names, *outputs.names], "deconvolve")

    at = positions(patches.axes)
    index = {each.name: each.position(at[each.name], at[tap]) for each, tap in zip(windows, taps.names)}
    if group:
        name, per_group = outputs[0].name, outputs[0].extent
        index[name], lengths[name] = at[group[0].name] * per_group + at[name], per_group * groups
    return fold_by_name(patches, steps.resized(lengths), index, fits)


def _with_channel(x: Tensor, w: Tensor, over: AxisNames | None) -> tuple[Tensor, Tensor, AxisNames]:
    """Where `over` names no axis, both operands get a last one of length 1 to sum over."""
    if over is not None and (names := as_names(over)):
        return x, w, names
    check_tensors("convolve", x, w)
    channel = x.axes.fresh_name("channel", w.axes.names)
    return broadcast(x, {channel: 1}), broadcast(w, {channel: 1}), channel


def _transposed_lengths(
    axes: Axes, windows: Sequence[Window], out_size: Mapping[str, Size] | None
) -> tuple[dict[str, Size], list[Requirement]]:
    lengths = {each.name: each.reach(axes[each.name].extent) for each in windows}
    asked = per_axis(out_size, lengths, "out_size", None)
    fits = []
    for each in windows:
        name, least = each.name, lengths[each.name]
        if asked[name] is not None:
            (lengths[name],) = Axes({name: asked[name]}).extents
            # Shorter ones are those that `cover_all` rounds up to this length.
            low, high = (least - each.stride + 1), (least + max(each.stride, each.dilation) - 1)
            start = f'with {axes} and this window, out_size on "{name}" must be at'
            fits.append(Requirement(lengths[name], low, start + " least {right}, but is {left}.", at_least=True))
            fits.append(Requirement(high, lengths[name], start + " most {left}, but is {right}.", at_least=True))
        message = f'the pad on "{name}" leaves nothing of the result: its length would be {{left}}.'
        fits.append(Requirement(lengths[name], 1, message, at_least=True))
    return lengths, list(require(fits))


def _inner_axes(x: Tensor, w: Tensor, windows: Sequence[Window], groups: int) -> tuple[Axes, Axes]:
    """Axes for the taps, and one for the groups if there are any, named apart from both operands' axes."""
    taken = Axes([*x.axes, *w.axes.without(x.axes.names)])
    return tap_axes(taken, windows), Axes([Axis(taken.fresh_name("group"), groups)] if groups > 1 else [])


def check_filter(
    x: Tensor, w: Tensor, over: AxisNames, window: Mapping[str, str], groups: int, action: str
) -> tuple[str, Axes]:
    """Check the names in a convolution's call. Returns the summed axis and the filter's output axes."""
    check_tensors(action, x, w)
    if not isinstance(window, Mapping) or not window:
        raise AxisError(f'window maps data axes to filter axes, as in {{"H": "R", "W": "S"}}, but got {window!r}.')
    summed = x.axes.positions(over, f"{action} over")
    if len(summed) != 1:
        raise AxisError(f"cannot {action} over {over!r}: name one channel axis.")
    over = x.axes[summed[0]].name
    x.axes.positions(window, "slide along")
    w.axes.positions([over, *window.values()], "find the filter axis")
    if over in window:
        raise AxisError(f'cannot {action} over "{over}" and slide along it too.')
    remaining = w.axes.without([over, *window.values()])
    if clash := [name for name in remaining.names if name in window]:
        raise AxisError(f'cannot {action} {x.axes} with {w.axes}: the result would have "{clash[0]}" twice.')
    outputs = remaining.without(x.axes.names)
    if positive(groups, "groups") > 1 and len(outputs) != 1:
        raise AxisError(f"with groups, the filter needs exactly one output axis, but {w.axes} has {outputs.names}.")
    return over, outputs
