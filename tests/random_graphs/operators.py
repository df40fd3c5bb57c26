"""Steps that add about one operator each. A step takes the builder and returns its result."""

import numpy as np
from onnx import TensorProto, helper

from support import node


def ranked(b, least=1, dtype=None):
    return b.take(lambda value: value.rank >= least, dtype)


def axis_of(b, x):
    return b.random.randrange(-x.rank, x.rank)


def new_input(b):
    channels = b.pick(1, 2, 3, 4, 8, 16, 33)
    shapes = (
        [b.batch, channels],
        [b.batch, b.length, channels],
        [b.batch, channels, b.pick(b.length, 5), b.pick(1, 4, 6)],
    )
    return b.input(b.pick(*shapes, *shapes, [b.length], []), b.pick(*[np.float32] * 6, np.int64, np.int32, np.bool_))


def unary(b):
    x = b.take()
    if b.chance(0.15):
        return b(b.pick("Sqrt", "Log", "Reciprocal"), b("Add", b("Abs", x), 0.5))
    if b.chance(0.15):
        return b("Clip", x, b.pick(0, 0, -1, None), b.pick(6, 1, None))
    if b.chance(0.1):
        return b("Pow", x, b.pick(1, 2, 3, 4))
    if x.exact and b.chance(0.1):
        return b(b.pick("Floor", "Sign", "Round"), x)
    names = "Relu Sigmoid Tanh Neg Abs Exp Erf Softplus Gelu HardSwish HardSigmoid LeakyRelu Elu Sin"
    return b(b.pick(*names.split()), x)


def binary(b):
    x = b.take(dtype=b.pick(np.float32, None))
    other = b.partner(x)
    if x.dtype == np.bool_:
        return b.either_order(b.pick("And", "Or", "Xor"), x, other)
    if x.dtype == np.float32 and b.chance(0.15):
        return b("Div", x, b("Add", b("Abs", other), 0.5))
    return b.either_order(b.pick("Add", "Add", "Mul", "Mul", "Sub", "Min", "Max"), x, other)


def compare(b):
    x = b.take(lambda value: value.exact and value.dtype != np.bool_, None)
    other = b.partner(x)
    b.need(other.exact)
    return b(b.pick("Less", "Greater", "LessOrEqual", "GreaterOrEqual", "Equal"), x, other)


def where(b):
    x = b.take()
    return b("Where", b.partner(b("IsNaN", x)), x, b.partner(x))


def cast(b):
    x = b.take(lambda value: value.exact, None)
    if x.dtype == np.float32 and b.chance(0.3):
        return b("Cast", b("Cast", x, to=TensorProto.DOUBLE), to=TensorProto.FLOAT)
    return b(
        "Cast",
        x,
        to=b.pick(TensorProto.FLOAT, TensorProto.FLOAT, TensorProto.INT64, TensorProto.INT32, TensorProto.BOOL),
    )


def transpose(b):
    x = ranked(b, 2)
    return b("Transpose", x, perm=b.random.sample(range(x.rank), x.rank))


def reshape(b):
    x = ranked(b)
    dims, axis = x.dims, b.random.randrange(x.rank)
    way = b.pick("merge", "split", "unsqueeze", "squeeze")
    if way == "merge":
        return b.reshape(x, [*dims[:axis], -1, *dims[axis + 2 :]])
    if way == "split":
        return b.reshape(x, [*dims[:axis], *b.pick([-1, 2], [2, -1], [-1, 3]), *dims[axis + 1 :]])
    b.need(x.rank < 6)
    return b("Unsqueeze" if way == "unsqueeze" else "Squeeze", x, b.ints([axis]))


def slice_(b):
    x = ranked(b)
    step = b.pick(1, 1, 1, 2, -1, -2)
    start, end = b.pick(0, 0, 1, -2), b.pick(2**62, 2**62, -1, 3, 1)
    start, end = (start, end) if step > 0 else (b.pick(-1, 2), b.pick(-(2**62), 0))
    result = b("Slice", x, b.ints([start]), b.ints([end]), b.ints([axis_of(b, x)]), b.ints([step]))
    b.need(result.arrays[0].size > 0)
    return result


def one_row(b):
    x = ranked(b, 2)
    return b("Gather", x, b.ints(b.pick(0, -1)), axis=b.pick(1, 1, 0))


def split(b):
    x = ranked(b)
    axis = axis_of(b, x)
    b.need(isinstance(x.dims[axis], int) and x.dims[axis] % 2 == 0)
    first, second = b("Split", x, axis=axis, num_outputs=2, results=2)
    b.offer(first)
    return second


def pad(b):
    x = ranked(b, dtype=np.float32)
    amounts = [b.pick(0, 0, 0, 1, 2) for _ in range(2 * x.rank)]
    return b("Pad", x, b.ints(amounts), b.pick(None, 1.5), mode=b.pick("constant", "constant", "edge"))


def concat(b):
    x = ranked(b)
    axis = b.random.randrange(x.rank)

    def fits(other):
        return other.rank == x.rank and all(i == axis or other.dims[i] == x.dims[i] for i in range(x.rank))

    return b("Concat", x, *(b.take(fits, x.dtype) for _ in range(b.pick(1, 1, 2, 3, 30))), axis=axis)


def expand(b):
    x = b.take(lambda value: value.rank < 5, None)
    if x.rank > 0 and b.chance(0.3):
        return b("Tile", x, b.ints([b.pick(1, 1, 2) for _ in x.dims]))
    dims = [b.pick(1, 3, b.length) if dim == 1 else b.pick(1, dim) for dim in [1] * b.pick(0, 1) + x.dims]
    return b("Expand", x, b.shape(dims))


def positions(b):
    """Indices that count, as in the code that exporters write for masks."""
    result = b.count_to(b.pick(b.length, b.batch, 3))
    if b.chance(0.5):
        inner = b.pick(b.length, 2)
        rows = b("Mul", b("Unsqueeze", result, b.ints([1])), b.pick(b.size(inner), b.ints(1), b.ints(-1), b.ints(0)))
        result = b.either_order(b.pick("Add", "Add", "Sub"), rows, b.count_to(inner))
    return b("Add", result, b.ints(b.pick(1, -1))) if b.chance(0.3) else result


def gather(b):
    x = ranked(b)
    axis = axis_of(b, x)
    b.need(x.rank < 5 and all(array.size for array in x.arrays))
    least = min(array.shape[axis] for array in x.arrays)
    if b.chance(0.4):
        return b("Gather", x, b.pick(positions, lambda b: b.count_to(x.dims[axis]))(b), axis=axis)
    if b.chance(0.3):
        shape = [min(array.shape[i] for array in x.arrays) for i in range(x.rank)]
        return b("GatherElements", x, b.ints(b.numbers.integers(-least, least, shape)), axis=axis)
    return b("Gather", x, b.ints(b.numbers.integers(-least, least, b.pick((), (1,), (2,), (3,), (2, 2)))), axis=axis)


def reduce(b):
    x = ranked(b, dtype=np.float32)
    b.need(all(array.size for array in x.arrays))
    axes = [-1] if b.chance(0.4) else b.random.sample(range(x.rank), b.random.randint(1, x.rank))
    name = b.pick("ReduceSum", "ReduceMean", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceL2", "ReduceLogSumExp")
    if b.chance(0.5):
        return b(name, x, b.ints(axes), keepdims=b.pick(0, 1))
    return b(b.pick("Sub", "Mul", "Max"), x, b.maybe_offer(b(name, x, b.ints(axes))))


def along_axis(b):
    x = ranked(b, dtype=np.float32)
    axis = b.pick(-1, axis_of(b, x))
    b.need(all(array.size for array in x.arrays))
    if x.exact and b.chance(0.3):
        return b("ArgMax", x, axis=axis, keepdims=b.pick(0, 1))
    if b.chance(0.15):
        return b("TopK", x, b.ints([b.pick(1, 2)]), axis=axis, results=2)[0]
    return b("CumSum", x, b.ints(axis)) if b.chance(0.2) else b(b.pick("Softmax", "LogSoftmax"), x, axis=axis)


def pool(b):
    x = b.take(lambda value: value.rank == 4 and all(min(array.shape[1:]) > 1 for array in value.arrays))
    way = b.pick("MaxPool", "AveragePool", "GlobalAveragePool", "Resize", "InstanceNormalization")
    if way == "Resize":
        return b(way, x, None, b.constant([1.0, 1.0, 2.0, 2.0]), mode=b.pick("nearest", "linear"))
    if way == "InstanceNormalization":
        return b(way, x, b.weights(x.dims[1]), b.weights(x.dims[1]), epsilon=1e-2)
    if way == "GlobalAveragePool":
        return b(way, x)
    return b(
        way,
        x,
        **b.pick({"kernel_shape": [2, 2]}, {"kernel_shape": [3, 3], "pads": [1] * 4}),
        strides=[b.pick(1, 2)] * 2,
    )


def non_zero(b):
    x = b.take(lambda value: value.exact and value.rank > 0)
    return b("GatherND", x, b("Transpose", b("NonZero", b("Greater", x, 0.3))))


def control_flow(b):
    x = b.take()

    def info(name, element=TensorProto.FLOAT, shape=None):
        return helper.make_tensor_value_info(f"{name}{b.count}", element, shape)

    if b.chance(0.5):

        def branch(op_type):
            result = info(op_type)
            return helper.make_graph([node(op_type, [x.name], [result.name])], op_type, [], [result])

        return b("If", b.input([], np.bool_), then_branch=branch("Tanh"), else_branch=branch("Neg"), captures=[x])
    inputs = [info("step", TensorProto.INT64, []), info("go", TensorProto.BOOL, []), info("state")]
    outputs = [info("go_on", TensorProto.BOOL, []), info("next")]
    steps = [node("Identity", inputs[1].name, outputs[0].name), node("Add", [inputs[2].name, x.name], outputs[1].name)]
    body = helper.make_graph(steps, "body", inputs, outputs)
    return b("Loop", b.ints(b.pick(0, 1, 3)), b.constant(True), x, body=body, captures=[x])


STEPS = {
    new_input: 2,
    unary: 8,
    binary: 10,
    compare: 2,
    where: 3,
    cast: 2,
    transpose: 6,
    reshape: 6,
    slice_: 4,
    one_row: 3,
    split: 2,
    pad: 2,
    concat: 3,
    expand: 2,
    positions: 1,
    gather: 4,
    reduce: 6,
    along_axis: 3,
    pool: 5,
    non_zero: 0.4,
    control_flow: 0.6,
}
