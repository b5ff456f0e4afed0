"""The ops behind a tensor's operators and methods."""

from axfuse.graph.primitives import copying, elementwise, slicing, views
from axfuse.graph.tensor import METHODS

METHODS.update(
    absolute=elementwise.absolute,
    add=elementwise.add,
    bitwise_and=elementwise.bitwise_and,
    bitwise_or=elementwise.bitwise_or,
    bitwise_xor=elementwise.bitwise_xor,
    cast=elementwise.cast,
    deepcopy=copying.deep_copy,
    divide=elementwise.divide,
    equal=elementwise.equal,
    floor_divide=elementwise.floor_divide,
    invert=elementwise.invert,
    left_shift=elementwise.left_shift,
    less=elementwise.less,
    less_equal=elementwise.less_equal,
    multiply=elementwise.multiply,
    negative=elementwise.negative,
    not_equal=elementwise.not_equal,
    power=elementwise.power,
    remainder=elementwise.remainder,
    right_shift=elementwise.right_shift,
    subtract=elementwise.subtract,
    order=views.order,
    rename=views.rename,
    subscript=slicing.select,
)
