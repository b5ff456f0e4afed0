"""The steps of a random graph. Each takes the builder and a tensor, and returns one or more new tensors."""

import math
import operator

import axfuse as af
from axfuse.graph.dtypes import is_float


class Unsuitable(Exception):
    """This step does not fit this tensor."""


def _names(b, x, least=1, most=3):
    if len(x.axes) < least:
        raise Unsuitable
    return b.some(x.axes.names, least, most)


def _floating(b, x):
    return x if is_float(x.dtype) else (x % 16).astype(b.float_type)


def _channel(b, x):
    return "C" if "C" in x.axes and (b.large or b.chance(0.5)) else _names(b, x)[0]


def _along(b, x, name):
    return b.leaf([x.axes[name]], x.dtype.name)


# Elementwise

_UNARY = (af.relu, af.relu, af.tanh, af.sigmoid, af.abs, operator.neg, af.gelu, af.silu, af.softplus, af.mish, af.elu)
_UNARY += (af.leaky_relu, af.hard_sigmoid, af.hard_swish, af.sin, af.cos, af.erf, af.sign, af.floor, af.ceil, af.round)
_UNARY += (af.trunc, af.stop_gradient, lambda x: af.exp(af.clip(x, -3, 2)), lambda x: af.expm1(-af.abs(x)))
_POSITIVE = (af.log, af.log1p, af.sqrt, af.rsqrt, lambda x: 1 / x, lambda x: x**-1.5)


def unary(b, x):
    if not is_float(x.dtype) and b.chance(0.7):
        return b.one_of(af.abs, af.sign, af.relu, operator.neg, operator.invert, lambda x: x**2)(x)
    x = _floating(b, x)
    return b.one_of(*_POSITIVE)(af.abs(x) + 0.5) if b.chance(0.15) else b.one_of(*_UNARY)(x)


def binary(b, x):
    y = b.partner(x)
    ops = [operator.add, operator.add, operator.mul, operator.sub, af.maximum, af.minimum]
    if not is_float(x.dtype) and not (isinstance(y, af.Tensor) and is_float(y.dtype)):
        ops += [operator.floordiv, operator.mod, operator.and_, operator.xor, operator.lshift, operator.rshift]
    elif b.chance(0.1):
        return x / (abs(y) + 1)
    return b.one_of(*ops)(*b.shuffled([x, y]))


def choose(b, x):
    mask = b.one_of(operator.lt, operator.ge, operator.eq, operator.ne)(x, b.partner(x))
    if b.chance(0.3):
        mask = b.one_of(operator.and_, operator.or_, operator.xor)(~mask, b.leaf(b.some(x.axes, 0, 2), "bool"))
    return mask if b.chance(0.25) else af.where(mask, *b.shuffled([x, b.partner(x)]))


def cast(b, x):
    if b.chance(0.6):
        return _floating(b, x).astype(b.any_float_type())
    return (af.clip(x * 4, 0, 100) if is_float(x.dtype) else x).astype(b.one_of("bool", b.any_integer_type()))


def bias(b, x):
    name = x.axes.names[-1] if x.axes and b.chance(0.2) else _channel(b, x)
    name = b.channel if b.chance(0.8) and b.channel in x.axes else name
    return b.one_of(operator.add, operator.add, operator.sub, operator.mul)(*b.shuffled([x, _along(b, x, name)]))


def position(b, x):
    return x + af.iota(x.axes, _names(b, x)[0]) % 3


def dropout(b, x):
    return af.dropout(_floating(b, x), 0.25, b.random.randrange(100))


# Views


def reorder(b, x):
    return x.order(b.shuffled(x.axes.names))


def rename(b, x):
    names = _names(b, x, 1, 2)
    return x.rename(dict(zip(names, names[::-1] if len(names) == 2 else b.new_names(1, x.axes))))


def _selection(b, x):
    selection = {}
    for name in _names(b, x, 1, 2):
        n = b.shape(x.axes)[name]
        start, stop = b.one_of(None, 1, n // 3, -(n // 2) - 1), b.one_of(None, None, -1, n - n // 4)
        step = b.one_of(1, 1, 2, 3, -1, -2)
        chosen = slice(start, stop, step) if step > 0 else slice(stop, start, step)
        selection[name] = b.random.randrange(-n, n) if n and b.chance(0.15) else chosen
    return selection


def subscript(b, x):
    return x[_selection(b, x)]


def set_slice(b, x):
    selection = _selection(b, x)
    return af.set_slice(x, selection, b.partner(x[selection]))


def pad(b, x):
    amounts = {name: (b.random.randint(0, 3), b.random.randint(0, 4)) for name in _names(b, x, 1, 2)}
    return af.pad(x, amounts, b.one_of(0, 0, 1))


def merge(b, x):
    names = _names(b, x, 2)
    return af.merge(x, names, names[0])


def reduce_merged(b, x):
    """Indices with divisions in them, under loops that a kernel may split, reorder and merge again."""
    x = merge(b, x)
    return b.one_of(af.sum, af.max)(x, _names(b, x, min(len(x.axes), 2)))


def split(b, x):
    name = _names(b, x)[0]
    n = b.shape(x.axes)[name]
    parts = b.shuffled([(b.new_names(1, x.axes)[0], b.one_of(*(d for d in range(1, 17) if n % d == 0))), (name, None)])
    return af.split(x, name, dict(parts))


def repeat(b, x):
    kind = b.random.randrange(3)
    if kind == 0:
        return reorder(b, af.broadcast(x, {b.new_names(1, x.axes)[0]: b.any_length(9)}))
    name = _names(b, x)[0]
    return af.tile(x, {name: b.one_of(2, 3)}) if kind == 1 else af.flip(x, name)


def concat(b, x):
    name = _names(b, x)[0]
    parts = [x, *(b.leaf(x.axes.resized({name: b.any_length(17)}), x.dtype.name) for _ in range(b.one_of(1, 0, 2)))]
    if b.chance(0.5):
        parts.append(unary(b, x))
    return af.stack([x, parts[-1]], b.new_names(1, x.axes)[0]) if b.chance(0.2) else af.concat(b.shuffled(parts), name)


def upsample(b, x):
    scale = {name: b.one_of(2, 3) for name in _names(b, x, 1, 2)}
    return af.upsample(_floating(b, x), scale, b.one_of("nearest", "linear"), b.chance(0.5))


# Reductions


def reduce(b, x):
    over = _names(b, x)
    op = b.one_of(af.sum, af.sum, af.mean, af.mean, af.max, af.min, af.var, af.argmax, af.argmin, af.prod)
    if op in (af.mean, af.var):
        x = _floating(b, x)
    result = op(1 + af.tanh(x) / 8 if op is af.prod and is_float(x.dtype) else x, over)
    return [result, x - result] if b.chance(0.3) else result


def cumsum(b, x):
    return af.cumsum(x, _names(b, x)[0], b.chance(0.5), b.chance(0.5))


def softmax(b, x):
    return b.one_of(af.softmax, af.log_softmax)(_floating(b, x), _names(b, x, 1, 2))


def normalize(b, x):
    x, channel = _floating(b, x), _channel(b, x)
    parameters = {"scale": _along(b, x, channel), "bias": _along(b, x, channel)} if b.chance(0.6) else {}
    kind = b.random.randrange(4)
    if kind == 0:
        return af.lrn(x, {name: b.one_of(3, 2, 5) for name in _names(b, x, 1, 2)}, alpha=0.5)
    if kind == 1:
        return af.group_norm(x, channel, b.one_of(2, 1, 3), _names(b, x), eps=0.01, **parameters)
    return af.normalize(x, _names(b, x), eps=0.01, **parameters)


def batch_norm(b, x):
    x = _floating(b, x)
    channel = b.channel if b.channel in x.axes else _channel(b, x)
    mean, variance = (
        b.leaf([x.axes[channel]], x.dtype.name, kinds=("variable",), values=lambda s: b.numbers.uniform(0.5, 2, s))
        for _ in range(2)
    )
    scale, shift = _along(b, x, channel), _along(b, x, channel)
    return af.batch_norm(x, x.axes.without(channel).names, mean, variance, scale, shift, b.chance(0.3), eps=0.01)


def _geometry(b, names):
    def each(*options):
        return b.one_of(*options) if b.chance(0.5) else {name: b.one_of(*options) for name in names}

    pads = each(0, 1, 1, 1, 2, (0, 1), (2, 0))
    return {"stride": each(1, 1, 1, 2, 2, 3), "pad": pads, "dilation": each(1, 1, 1, 1, 2, 3) if b.chance(0.4) else 1}


def pool(b, x):
    window = {name: b.one_of(2, 3, 1, 4) for name in _names(b, x, 1, 3)}
    options = _geometry(b, window) | {"ceil": b.chance(0.3)}
    kind = b.random.randrange(5)
    if kind < 2:
        return af.avg_pool(
            _floating(b, x), window, count_pad=kind == 0, **options | {"pad": options["pad"] if kind == 0 else 0}
        )
    if kind < 4:
        return af.maximum(af.max_pool(x, window, **options), 0)  # a window may hold only padding
    values, indices = af.max_pool_with_indices(x, window, b.one_of(None, 1, 2))
    return [indices, af.max_unpool(values, indices, {name: x.axes[name].extent for name in window})]


def windows(b, x):
    """Short windows in a row, on an innermost length that whole vectors fit."""
    x = _floating(b, x)
    if not x.axes:
        raise Unsuitable
    last = x.axes.names[-1]
    x = af.pad(x, {last: (0, -b.shape(x.axes)[last] % 4)})
    for _ in range(b.one_of(1, 2, 2, 3)):
        window, kind = {name: b.one_of(3, 3, 2, 5) for name in _names(b, x, 1, 2)}, b.random.randrange(4)
        same = {name: (taps // 2, (taps - 1) // 2) for name, taps in window.items()}
        if kind == 0:
            x = af.lrn(x, window, alpha=0.5, beta=b.one_of(0.75, 0.5, 1))
        elif kind == 1:
            x = af.upsample(x, dict.fromkeys(window, b.one_of(2, 2, 4, 3)), "linear", b.chance(0.5))
        else:
            x = (af.avg_pool if kind == 2 else af.max_pool)(x, window, b.one_of(1, 1, 2), same)
        x = x * b.partner(x) if b.chance(0.3) else x
    return x


# Lookups


def _picks(b, x, name):
    batch = b.some(x.axes.without(name), 0, 2)
    new = [af.Axis(each, b.any_length(33)) for each in b.new_names(b.one_of(1, 1, 0, 2), x.axes)]
    return b.indices([*batch, *new], b.shape(x.axes)[name])


def take(b, x):
    name = _names(b, x)[0]
    return af.take(x, _picks(b, x, name), name)


def embed(b, x):
    """A few rows of a new table, for which an update can be sparse."""
    table = b.leaf(
        {"row": b.any_length(), **{a.name: a.extent for a in x.axes[-1:]}}, x.dtype.name, kinds=("variable",)
    )
    return x * af.take(table, b.indices(x.axes[:-1][:1], table.axes["row"].length), "row")


def scatter(b, x):
    name = _names(b, x)[0]
    picks = _picks(b, x, name)
    picked = af.take(x, picks, name)
    updates = unary(b, picked) if b.chance(0.3) else b.leaf(picked.axes, x.dtype.name)
    return af.scatter(x, picks, updates, name, add=b.chance(0.5))


def loss(b, x):
    x, name = _floating(b, x), _names(b, x)[0]
    labels = b.indices(x.axes.without(name), b.shape(x.axes)[name])
    if b.chance(0.3):
        return af.svm_loss(x, labels, name, b.one_of(1, 2))
    return af.cross_entropy(x, labels, name, _along(b, x, name) if b.chance(0.3) else None)


# Products


def _width(b):
    return b.one_of(16, 24, 32, 33, 64, 65, 130) if b.large else b.any_length(33)


def _layer(b, y):
    return operator.add(*b.shuffled([y, _along(b, y, b.channel)])) if b.channel and b.chance(0.5) else y


def dot(b, x):
    shape = b.shape(x.axes)
    over = [_channel(b, x)] if b.large else _names(b, x, 0 if b.chance(0.05) else 1, 2)
    scale = 1 / math.sqrt(max(math.prod(shape[name] for name in over), 1))
    rest = x.axes.without(over)
    if is_float(x.dtype) and rest and b.chance(0.15):  # both operands are computed
        other = b.one_of(*(y for y in [x, *b.pool] if b.shape(y.axes) == shape))
        return af.dot(x, other.rename({rest[0].name: b.new_names(1, x.axes)[0]}), over) * scale
    new = [af.Axis(name, _width(b)) for name in b.new_names(b.one_of(1, 1, 1, 1, 2, 0), x.axes)]
    batch = b.some(rest, 1, 1) if rest and b.chance(0.2) else []
    w = b.leaf([*(x.axes[name] for name in over), *new, *batch], x.dtype.name, scale)
    b.channel = new[0].name if new else ""
    return _layer(b, af.dot(*b.shuffled([x, w]), over))


def _convolve(b, x, transposed):
    if len(x.axes) < 2:
        raise Unsuitable
    over = _channel(b, x)
    image = b.large and "H" in x.axes and "W" in x.axes and over not in "HW"
    sliding = ["H", "W"] if image else b.some(x.axes.without(over).names, b.one_of(1, 2), 3)
    channels = b.shape(x.axes)[over]
    groups = b.one_of(*(g for g in (2, 3, 4, channels) if g and channels % g == 0), 1) if b.chance(0.25) else 1
    width = _width(b) if groups == 1 else b.one_of(1, 2, 3, 8, 16) if groups < 5 else b.one_of(1, 2)
    square = b.one_of(3, 3, 3, 1, 5) if b.chance(0.6) else None
    taps = {name + "t": square or b.one_of(1, 2, 3, 4) for name in sliding}
    sides = {over: channels, "out": width} if transposed else {over: channels // groups, "out": width * groups}
    w = b.leaf(taps | sides, x.dtype.name, 1 / math.sqrt(max(channels // groups, 1) * math.prod(taps.values())))
    options = {"pad": b.one_of(1, 1, 0, 2)} if square == 3 and b.chance(0.6) else _geometry(b, sliding)
    options |= {"groups": groups} | ({} if transposed else {"cover_all": b.chance(0.15)})
    b.channel = over
    convolve = af.conv_transpose if transposed else af.conv
    return _layer(b, convolve(x, w, over, dict(zip(sliding, taps)), **options).rename(out=over))


def conv(b, x):
    return _convolve(b, x, transposed=False)


def conv_transpose(b, x):
    return _convolve(b, x, transposed=True)


def recur(b, x):
    """One weight and one bias, used several times, and their gradients."""
    x, name = _floating(b, x), max(_names(b, x), key=b.shape(x.axes).get)
    length, (new,) = b.shape(x.axes)[name], b.new_names(1, x.axes)
    if not 0 < length <= 130 or not isinstance(x.axes[name].extent, int):
        raise Unsuitable
    w = b.leaf({name: length, new: length}, x.dtype.name, 1 / math.sqrt(length), kinds=("variable",))
    bias = _along(b, x, name)
    for _ in range(b.one_of(4, 5)):
        x = af.tanh(af.dot(x, w, name).rename({new: name}) + bias)
    return af.grad(x, [w, bias], b.leaf(x.axes, x.dtype.name))


def attention(b, x):
    x, name = _floating(b, x), _names(b, x, 2)[0]
    axes = [x.axes[name], af.Axis("key", b.any_length(33)), *b.some(x.axes.without(name), 0, 1)]
    mask = b.leaf(axes[1:], "bool") if b.chance(0.4) else None
    return af.attention(x, b.leaf(axes, x.dtype.name), b.leaf(axes, x.dtype.name), name, "key", mask)


# Loops, order and spectra


def scan(b, x):
    x, over = _floating(b, x), _names(b, x)[0]
    if b.shape(x.axes)[over] > 40:
        raise Unsuitable
    rest = x.axes.without(over)
    outer, mixed = b.leaf(b.some(rest, 0, 2), x.dtype.name), b.some(rest.names, 0, 1)

    def step(carry, row):
        state, before = carry
        new = af.tanh(state * outer + row - (af.mean(before, mixed) if mixed else before) / 2)
        return (new, state), b.one_of(new, state * row, row, outer)

    first = b.leaf(rest, x.dtype.name)
    (last, _), rows = af.scan(step, (first, b.one_of(first, af.full(rest, 0, x.dtype))), x, over, b.chance(0.3))
    return b.shuffled([last, rows])


def cond(b, x):
    x, flag = _floating(b, x), b.leaf([], "bool", kinds=("placeholder",))
    y = b.leaf(b.some(x.axes, 0, 2), x.dtype.name)
    branches = [lambda: x, lambda: af.sin(x) * y, lambda: af.cond(~flag, lambda: x + y, lambda: -x)]

    def with_a_lookup():  # which keeps it a branch, however small it is
        names = _names(b, x)
        return x - af.sum(af.sort(x, names[0]), names)

    branches.append(with_a_lookup)
    return af.cond(flag, *b.some(branches, 2, 2))


def while_loop(b, x):
    x, name = af.stop_gradient(_floating(b, x)), _names(b, x)[0]
    trips = b.leaf([], "int32", kinds=("placeholder", "constant"))

    def body(state):
        done, a, c = state
        return done + 1, af.flip(c, name), af.sin(a) + x

    _, *lasts = af.while_loop(lambda state: state[0] < trips, body, (0, x, -x))
    return af.stop_gradient(b.one_of(*lasts))


def sort(b, x):
    name, kind = _names(b, x)[0], b.random.randrange(5)
    if kind == 0:
        return list(af.top_k(x, b.one_of(1, 2, 3), name))[::-1]
    return af.cummax(x, name) if kind == 1 else (af.argsort if kind == 2 else af.sort)(x, name, b.chance(0.5))


def fft(b, x):
    x, name = _floating(b, x), _names(b, x)[0]
    if b.special_values or b.shape(x.axes)[name] > 300:
        raise Unsuitable
    imag = b.leaf(x.axes, x.dtype.name) if b.chance(0.5) else None
    return af.rfft(x, name) if b.chance(0.3) else af.fft(x, imag, name, b.chance(0.5))


def chain_of_views(b, x):
    """Twenty views or more of a new leaf. Lengths that do not divide each other make the deepest indices."""
    x = b.leaf({"A": 6, "B": 10, "C": 21}, x.dtype.name)
    for _ in range(b.random.randint(7, 10)):
        p = b.shuffled([2, 2, 3, 3, 5, 7])
        flat = af.merge(x, b.shuffled("ABC"), "A")
        x = af.flip(af.split(flat, "A", {"A": p[0] * p[1], "B": p[2] * p[3], "C": p[4] * p[5]}), b.one_of(*"ABC"))
    return x


CLOSING = (scan, scan, scan, cond, cond, while_loop, sort, sort, fft, chain_of_views)
_ELEMENTWISE = (unary, unary, unary, binary, binary, binary, binary, choose, cast, bias, position, dropout)
_VIEWS = (reorder, reorder, rename, subscript, subscript, set_slice, pad, merge, merge, split, split, repeat, concat)
_REDUCTIONS = (reduce, reduce, reduce_merged, cumsum, softmax, normalize, batch_norm, pool, pool, upsample)
AFTER_A_LAYER = (bias, bias, bias, batch_norm, unary, unary, binary, reorder, conv, dot, subscript, merge, split)
WITHOUT_PRODUCTS = (*_ELEMENTWISE, *_VIEWS, *_REDUCTIONS, windows, take, embed, scatter, loss)
ALL = (*WITHOUT_PRODUCTS, dot, dot, dot, conv, conv, conv, conv_transpose, conv_transpose, attention)
