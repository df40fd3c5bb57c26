"""Steps that add about one operator each. A step takes the builder and returns its result."""

import numpy as np
import onnx
from onnx import TensorProto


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


def in_another_type(b):
    """A step or two in a type that wraps early, or that is wider, and back."""
    x = b.take(lambda value: value.exact and value.dtype != np.bool_, None)
    to = b.pick(TensorProto.INT8, TensorProto.UINT8, TensorProto.INT16, TensorProto.UINT32, TensorProto.DOUBLE)
    whole = b("Cast", x, to=TensorProto.INT32)
    y = b("Cast", b("Mul", whole, b.constant(b.pick(1, 50), np.int32)), to=to)
    for _ in range(b.pick(1, 2)):
        op_type = b.pick("Add", "Sub", "Mul", "Max", "Div", "Mod", "BitwiseXor", "Abs")
        y = b(op_type, y) if op_type == "Abs" else b(op_type, y, b.constant(np.int64(b.pick(3, 7, -5)).astype(y.dtype)))
    return b("Cast", b("Mod", b("Cast", y, to=TensorProto.INT64), b.ints(97)), to=b.pick(1, TensorProto.INT32))


def integer_division(b):
    x = b.take(dtype=b.pick(np.int64, np.int32))
    divisor = b.constant(b.pick(2, 3, -2, -3), x.dtype)
    return b.pick(lambda: b("Div", x, divisor), lambda: b("Mod", x, divisor, fmod=b.pick(0, 1)))()


def size_arithmetic(b):
    """A slice or a padding whose amount is computed from a size."""
    x = ranked(b)
    axis = b.random.randrange(x.rank)
    amount = b.size(b.pick(x.dims[axis], b.length))
    for _ in range(b.pick(1, 2, 3)):
        amount = b(b.pick("Add", "Sub", "Mul", "Div", "Mod", "Min", "Max"), amount, b.ints([b.pick(1, 2, 3, 4, -2)]))
    if b.chance(0.5):
        ends = b.pick((b.ints([0]), amount), (amount, b.ints([2**63 - 1])))
        return b("Slice", x, *ends, b.ints([axis]))
    b.need(x.dtype == np.float32 and all(array.size for array in x.arrays))
    return b("Pad", x, b("Concat", b.ints([0]), b("Abs", amount), axis=0), None, b.ints([axis]))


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


def scatter(b):
    x = ranked(b, dtype=np.float32)
    b.need(all(array.size for array in x.arrays))
    least = [min(array.shape[i] for array in x.arrays) for i in range(x.rank)]
    reduction = b.pick("none", "add", "mul", "max")
    # Without a reduction, ONNX leaves the result of repeated indices open.
    rows = b.numbers.choice(least[0], b.random.randint(1, least[0]), replace=reduction != "none")
    if b.chance(0.5):
        updates = b("Neg", b("Gather", b.take(lambda value: value.dims == x.dims), b.ints(rows)))
        return b("ScatterND", x, b.ints(rows[:, None]), updates, reduction=reduction)
    shape = [len(rows), *least[1:]]
    indices = np.broadcast_to(rows.reshape(-1, *[1] * (x.rank - 1)), shape)
    return b("ScatterElements", x, b.ints(indices), b.weights(*shape), reduction=reduction)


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


def subgraph(b, steps, inputs, outputs, **captures):
    """`steps` is in ONNX's text syntax, with `@` before names of its own and `{name}` for a captured value."""
    text = f"g ({inputs}) => ({outputs}) {{ {steps.format(**{k: v.name for k, v in captures.items()})} }}"
    return onnx.parser.parse_graph(text.replace("@", f"in{b.count}_"))


def if_(b):
    x = b.take()
    captures = {"x": x, "other": b.partner(x)}
    steps = ["@y = Tanh({x})", "@y = Identity({x})", "@s = Mul({x}, {other}) @y = Relu(@s)", "@y = Sub({other}, {x})"]
    steps += ["@y = Concat<axis = 0>({x}, {x})", "@s = Softmax({x}) @y = Add(@s, {other})"] * (x.rank > 0)
    first, second = (subgraph(b, each, "", "float[] @y", **captures) for each in b.random.sample(steps, 2))
    from_size = b("Squeeze", b("Less", b.size(b.length), b.ints([6]))) if b.chance(0.3) else None
    condition = from_size or b.pick(lambda: b.input([], np.bool_), lambda: b.constant(b.chance(0.5)))()
    return b("If", condition, then_branch=first, else_branch=second, captures=captures.values())


def loop(b):
    x = b.take()
    steps = ["@next = Add(@state, {x})", "@t = Tanh(@state) @next = Mul(@t, {x})", "@next = Identity({x})"]
    steps += ["@next = Concat<axis = 0>(@state, {x})"] * (x.rank > 0)
    goes_on = b.pick("@go_on = Identity(@go)", "@go_on = Less(@step, {limit})")
    text = f"{b.pick(*steps)} {goes_on} @count = Cast<to = 1>(@step) @item = Add({{x}}, @count)"
    captures = {"x": x, "limit": b.ints(1)}
    ports = "int64 @step, bool @go, float[] @state", "bool @go_on, float[] @next, float[] @item"
    trips = b.pick(0, 1, 3)
    body = subgraph(b, text, *ports, **captures)
    last, items = b("Loop", b.ints(trips), b.constant(True), x, body=body, captures=captures.values(), results=2)
    # ONNX does not say what shape no items have.
    if trips > 0 and x.rank < 5:
        b.offer(items)
    return last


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
    if_: 1,
    loop: 1,
    scatter: 1.5,
    in_another_type: 2,
    integer_division: 1,
    size_arithmetic: 2,
}
