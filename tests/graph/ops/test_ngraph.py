import numpy as np
import pytest
import torch
import torch.nn.functional as F

import axfuse as af
import axfuse.ngraph as ng
from axfuse.ngraph import ax, bprop_conv, executor, output_dim, rng, update_conv
from axfuse.testing import assert_close


def axes(names, *shared):
    return ng.make_axes([*(ng.make_axis(name=name) for name in names), *shared])


@pytest.mark.parametrize(("filter_names", "output_names"), [("CDHWK", "CDHW"), ("CTRSK", "KMPQ")])
def test_a_convolution_and_its_gradients_agree_with_pytorch(filter_names, output_names):
    params = dict(pad_d=0, pad_h=1, pad_w=2, str_d=1, str_h=2, str_w=1, dil_d=1, dil_h=1, dil_w=2)
    ax_i, ax_f, ax_o = axes("CDHW", ax.N), axes(filter_names), axes(output_names, ax.N)
    ax_i.set_shape((3, 4, 9, 8, 5))
    ax_f.set_shape((3, 2, 3, 2, 6))
    ax_o[:-1].set_shape((6, output_dim(4, 2, 0, 1), output_dim(9, 3, 1, 2), output_dim(8, 2, 2, 1, dilation=2)))
    assert ax_o.lengths == (6, 3, 5, 10, 5)

    inputs, filters, errors = ng.placeholder(ax_i), ng.placeholder(axes=ax_f), ng.placeholder(ax_o)
    output = ng.convolution(params, inputs, filters, axes=ax_o)
    assert output.axes.names == (*output_names, "N")
    gradients = [op(errors, inputs, filters, output) for op in (bprop_conv, update_conv)]
    arrays = [rng.uniform(-0.5, 0.5, each) for each in (ax_i, ax_f, output.axes)]
    with executor([output, *gradients], inputs, filters, errors) as function:
        results = function(*arrays)

    x, w, e = (torch.tensor(array, requires_grad=True) for array in arrays)
    y = F.conv3d(x.movedim(-1, 0), w.movedim(-1, 0), None, (1, 2, 1), (0, 1, 2), (1, 1, 2)).movedim(0, -1)
    for result, expected in zip(results, [y.detach(), *torch.autograd.grad(y, [x, w], e)]):
        assert_close(result, expected.numpy())


def test_the_generator_is_seeded():
    shape = [ng.make_axis(50), ng.make_axis(2).named("B")]
    first, second = (ng.RandomTensorGenerator(0, np.float32).uniform(2, 3, shape) for _ in range(2))
    np.testing.assert_array_equal(first, second)
    assert (first.shape, first.dtype) == ((50, 2), np.float32) and 2 <= first.min() < first.max() <= 3


def test_shapes_that_do_not_fit_are_value_errors():
    ax_i, ax_f = axes("CDHWN"), axes("CTRSK")
    with pytest.raises(ValueError, match="set_shape"):
        rng.uniform(0, 1, ax_i)
    with pytest.raises(ValueError, match="5 axes"):
        ax_i.set_shape((1, 2))
    ax_i.set_shape((2, 1, 4, 4, 1))
    ax_f.set_shape((2, 1, 3, 3, 1))
    inputs, filters = ng.placeholder(ax_i), ng.placeholder(ax_f)
    with pytest.raises(ValueError, match="filter shape must be length 5, found 4"):
        ng.convolution({}, inputs, ng.placeholder(ax_f[:-1]), {})
    with pytest.raises(ValueError, match="length 1 in the data"):
        ng.convolution({}, ng.placeholder(ax_i[1:2] + ax_i[:1] + ax_i[2:]), filters, {})
    with pytest.raises(ValueError, match=r"gives the lengths \(1, 1, 2, 2, 1\)"):
        ng.convolution({}, inputs, filters, ax_i)
    with pytest.raises(ValueError, match="pad_x"):
        ng.convolution({"pad_x": 1}, inputs, filters, ax_i)


def test_products_sums_and_derivatives():
    features, hidden, batch = ng.make_axis(3, "F"), ng.make_axis(2, "H"), ng.make_axis(4, "N")
    data, weights = rng.uniform(-1, 1, [features, batch]), rng.uniform(-1, 1, [hidden, features])
    x, w = ng.constant(data, [features, batch]), ng.variable([hidden, features], initial_value=lambda axes: weights)
    y = ng.dot(w, x) + ng.variable([hidden], initial_value=1) * ng.constant(2)
    expected = weights @ data + 2
    renamed = ng.cast_axes(y, [ng.make_axis(2, "G"), batch])
    assert renamed.axes.names == ("G", "N")
    cases = [
        (ng.axes_with_order(y, [batch, hidden]), expected.T),
        (ng.sum(y), expected.sum(0)),
        (ng.sum(y, reduction_axes=batch), expected.sum(1)),
        (ng.sum(renamed, out_axes=()), expected.sum()),
        (ng.deriv(ng.sum(y * y, out_axes=()), w), 2 * expected @ data.T),
        (ng.deriv(y, w, error=y), expected @ data.T),
    ]
    for found, (_, wanted) in zip(af.reference([tensor for tensor, _ in cases])(), cases):
        assert_close(found, wanted)
    with pytest.raises(ValueError, match="gives the lengths"):
        ng.cast_axes(y, [batch, hidden])
    with pytest.raises(ValueError, match="cannot fill"):
        ng.constant(data, [batch, features])


def test_deconvolution_and_pooling_agree_with_pytorch():
    def shaped(names, *lengths):
        return [ng.make_axis(length, name) for name, length in zip(names, lengths)]

    ax_i, ax_f = shaped("KMPQN", 2, 1, 4, 3, 2), shaped("CTRSK", 3, 1, 3, 2, 2)
    data, filters = rng.uniform(-1, 1, ax_i), rng.uniform(-1, 1, ax_f)
    x, peer = ng.constant(data, ax_i), torch.tensor(data).movedim(-1, 0)
    window = dict(R=3, S=2, pad_h=1, str_h=2)
    cases = [
        (
            ng.deconvolution(dict(pad_h=1, str_h=2), x, ng.constant(filters, ax_f), shaped("CDHWN", 3, 1, 8, 4, 2)),
            F.conv_transpose3d(peer, torch.tensor(filters).movedim(-1, 0), None, (1, 2, 1), (0, 1, 0), (0, 1, 0)),
        ),
        (
            ng.pooling(dict(window, op="max", J=2), x, axes("KMPQN")),
            F.max_pool3d(peer, (1, 3, 2), (1, 2, 1), (0, 1, 0)).amax(1, keepdim=True),
        ),
        (
            ng.pooling(dict(window, op="avg"), x, axes("KMPQN")),
            F.avg_pool3d(peer, (1, 3, 2), (1, 2, 1), (0, 1, 0), count_include_pad=False),
        ),
    ]
    for tensor, expected in cases:
        assert_close(af.reference(tensor)(), expected.movedim(0, -1))
    with pytest.raises(ValueError, match='"max" or "avg"'):
        ng.pooling(dict(op="l2"), x, ax_i)
