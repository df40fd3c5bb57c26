"""Steps that spell out what the rewrites look for, in many ways, and now and then with something slightly wrong."""

import math

import numpy as np
from onnx import TensorProto

LOWEST = float(np.finfo(np.float32).min)


def nearly(b, number):
    return number * b.pick(1.02, -1) if b.chance(0.08) else number


def product(b, *factors):
    factors = b.random.sample(factors, len(factors))
    if not any(hasattr(factor, "name") for factor in factors[:2]):
        factors.reverse()
    result = factors[0]
    for factor in factors[1:]:
        result = b.maybe_offer(b.either_order("Mul", result, factor))
    return result


def activation(b, x=None):
    x = x or b.take()
    other = b.partner(x) if b.chance(0.08) else x
    way = b.pick("gelu", "gelu_tanh", "silu", "hard_swish", "Relu", "Gelu", "Sigmoid")
    if way == "gelu":
        inner = b("Div", x, nearly(b, math.sqrt(2))) if b.chance(0.5) else product(b, x, nearly(b, math.sqrt(0.5)))
        return product(b, other, b.either_order("Add", b("Erf", inner), nearly(b, 1)), nearly(b, 0.5))
    if way == "gelu_tanh":
        cube = product(b, b("Pow", x, b.pick(3, 3, 3, 2)), nearly(b, 0.044715))
        inner = product(b, b.either_order("Add", x, cube), nearly(b, math.sqrt(2 / math.pi)))
        return product(b, other, b("Add", b("Tanh", inner), 1), 0.5)
    if way == "silu":
        return product(b, other, b.maybe_offer(b("Sigmoid", b("Mul", x, nearly(b, b.pick(1, 1, 1.702))))))
    if way == "hard_swish" and b.chance(0.5):
        return product(b, other, b("HardSigmoid", x, alpha=nearly(b, 1 / 6)))
    if way == "hard_swish":
        return b("Div", product(b, other, b("Clip", b("Add", x, nearly(b, 3)), 0, 6)), 6)
    return b(way, x)


def norm(b):
    x = b.take(lambda value: value.rank > 0 and all(array.size for array in value.arrays))
    if b.chance(0.3):
        return b("LayerNormalization", x, b.weights(x.dims[-1]), b.pick(None, b.weights(x.dims[-1])), epsilon=1e-2)
    axis = b.pick(-1, -1, b.random.randrange(x.rank))

    def mean(value):
        return b.maybe_offer(b("ReduceMean", value, b.ints([0 if b.chance(0.05) else axis])))

    centred = b.maybe_offer(b("Sub", x, mean(x))) if b.chance(0.7) else x
    squared = x if b.chance(0.08) else centred
    root = b("Sqrt", b.either_order("Add", mean(b.pick(b("Pow", squared, 2), b("Mul", squared, squared))), 1e-2))
    result = b("Div", centred, root) if b.chance(0.5) else b.either_order("Mul", centred, b("Reciprocal", root))
    for op_type in b.pick([], ["Mul"], ["Mul", "Add"], ["Mul", "Add"], ["Add", "Mul"]):
        vector = b.weights(x.dims[-1]) if isinstance(x.dims[-1], int) and b.chance(0.7) else b.partner(x)
        result = b.either_order(op_type, b.maybe_offer(result), vector)
    return result


def softmax(b):
    x = b.take(lambda value: value.rank > 0 and all(array.size for array in value.arrays))
    powers = b.maybe_offer(b("Exp", b("Sub", x, b("ReduceMax", x, b.ints([b.pick(-1, -1, 0)])))))
    sums = b("ReduceSum", powers, b.ints([-1]))
    return b("Div", powers, sums)


def epilogue(b, y, axis):
    """Scales, shifts, residuals and activations in any order, for a product with its channels on `axis`."""
    for _ in range(b.pick(0, 1, 2, 3, 4)):
        b.maybe_offer(y)
        channels = y.dims[axis]
        way = b.pick("vector", "vector", "residual", "activation", "partner", "batch_norm", "reshape")
        if way == "vector" and isinstance(channels, int):
            vector = b.weights(channels, *[1] * (y.rank - 1 - axis % y.rank))
            y = b.either_order(b.pick("Add", "Add", "Mul", "Sub"), y, b.pick(vector, vector, 0.7))
        elif way == "residual":
            same = [value for value in b.values if value.dims == y.dims and value.dtype == y.dtype]
            y = b.either_order("Add", y, b.pick(*same, b.input(y.dims)))
        elif way == "activation":
            y = activation(b, y)
        elif way == "partner":
            y = b.either_order(b.pick("Add", "Mul"), y, b.partner(y))
        elif way == "batch_norm" and axis == 1:
            statistics = [b.weights(channels) for _ in range(3)]
            y = b("BatchNormalization", y, *statistics, b.constant(b.numbers.uniform(0.5, 2, channels)))
        elif way == "reshape" and axis == -1 and y.rank < 5:
            y = b.pick(lambda y: b("Unsqueeze", y, b.ints([b.pick(0, -1)])), lambda y: b("Flatten", y, axis=-1))(y)
    return y


def project(b, x, width):
    b.need(isinstance(x.dims[-1], int))
    y = b("MatMul", x, b.weights(x.dims[-1], width, scale=max(x.dims[-1], 1) ** -0.5))
    return b.either_order("Add", y, b.weights(width)) if b.chance(0.7) else y


def linear(b):
    x = b.take(lambda value: value.rank > 1)
    if b.chance(0.2):
        other = b.take(lambda value: value.rank > 1 and value.dims[-1] == x.dims[-1])
        swapped = b("Transpose", other, perm=[*range(other.rank - 2), other.rank - 1, other.rank - 2])
        return epilogue(b, b("MatMul", x, swapped), -1)
    return epilogue(b, project(b, x, b.pick(1, 3, 8, 16, 24, x.dims[-1])), -1)


def convolution(b):
    x = b.take(lambda value: value.rank in (3, 4) and isinstance(value.dims[1], int))
    b.need(all(min(array.shape[1:]) > 0 for array in x.arrays))
    channels, axes, kernel = x.dims[1], x.rank - 2, b.pick(1, 1, 2, 3, 3)
    groups = b.pick(1, 1, channels, 2 - channels % 2)
    outputs = b.pick(channels, groups * b.pick(1, 2, 8))
    scale = (channels // groups * kernel**axes) ** -0.5
    options = {"group": groups, "strides": [b.pick(1, 1, 2)] * axes, "pads": [kernel // 2] * 2 * axes}
    if b.chance(0.15):
        x = b("Pad", x, b.ints([0, 0, *[b.pick(0, 1)] * axes, 0, 0, *[1] * axes]), b.pick(None, None, 0.5))
    bias = b.pick(None, b.weights(outputs))
    if b.chance(0.15):
        weights = b.weights(channels, outputs // groups, *[kernel] * axes, scale=scale)
        y = b("ConvTranspose", x, weights, bias, **options)
    else:
        y = b("Conv", x, b.weights(outputs, channels // groups, *[kernel] * axes, scale=scale), bias, **options)
    return epilogue(b, y, 1)


def visibility(b, batch, queries, keys):
    """Which keys each query sees: a triangle, perhaps on the wrong diagonal or side, padding, or both."""
    padding = b.reshape(b.input([batch, keys], np.bool_), [batch, 1, 1, keys])
    if b.chance(0.2):
        return padding
    shift = b.pick(*[0] * 8, 1, -1)
    way = b.pick("compare", "trilu", "table")
    if way == "compare":
        rows = b("Unsqueeze", b("Add", b.count_to(queries), b.ints(shift)), b.ints([1]))
        seen = b(b.pick(*["LessOrEqual"] * 5, "Less", "GreaterOrEqual"), b.count_to(keys), rows)
    elif way == "trilu":
        ones = b("Expand", 1, b.shape([queries, keys]))
        seen = b("Cast", b("Trilu", ones, b.ints(shift), upper=b.pick(0, 0, 0, 1)), to=TensorProto.BOOL)
    else:
        table = np.tri(40, 40, shift, np.bool_)
        table[2, 0] ^= b.chance(0.1)
        seen = b("Slice", b.constant(table), b.ints([0, 0]), b.shape([queries, keys]))
    return b.either_order("And", seen, padding) if b.chance(0.4) else seen


def attention(b):
    x = b.take(lambda value: value.rank == 3) if b.chance(0.5) else b.offer(b.input([b.batch, b.length, 8]))
    memory = x if b.chance(0.8) else b.input([x.dims[0], b.pick(5, b.length), 4])
    batch, queries, keys = x.dims[0], x.dims[1], memory.dims[1]
    heads, size = b.pick(1, 2, 4), b.pick(4, 8, 16, 32, 5)
    groups = b.pick(heads, heads, heads, 1, min(heads, 2))

    def by_head(source, count):
        split = b.reshape(b.maybe_offer(project(b, source, count * size)), [*source.dims[:2], count, size])
        result = b("Transpose", split, perm=[0, 2, 1, 3])
        if count == heads:
            return result
        axis = b.pick(2, 2, 2, 1)  # on axis 1 the copies alternate, which is not how groups are numbered
        dims = [batch, count, keys, size]
        dims.insert(axis, heads // count)
        return b.reshape(b("Expand", b("Unsqueeze", result, b.ints([axis])), b.shape(dims)), [batch, heads, keys, size])

    q, k, v = by_head(x, heads), by_head(memory, groups), by_head(memory, groups)
    if b.chance(0.5):
        k = b("Transpose", k, perm=[0, 1, 3, 2])
    else:
        k = b.reshape(b("Transpose", b.reshape(k, [-1, keys, size]), perm=[0, 2, 1]), [batch, heads, size, keys])
    if b.chance(0.5):
        scores = b("MatMul", b("Mul", q, size**-0.25), b("Mul", k, nearly(b, size**-0.25)))
    else:
        scores = b("Div", b("MatMul", q, k), nearly(b, size**0.5))

    fills = []
    for _ in range(b.pick(0, 1, 1, 1, 2)):
        b.maybe_offer(scores)
        way, fill = (
            b.pick("add", "add", "add", "replace", "replace", "bias", "scale"),
            b.pick(-math.inf, -math.inf, LOWEST, -1e30, -5),
        )
        if way == "bias":
            scores = b.either_order(b.pick("Add", "Add", "Sub"), scores, b.partner(scores))
        elif way == "scale":
            scores = b("Mul", scores, 0.8)
        else:
            seen = visibility(b, batch, queries, keys)
            fills.append(fill)
            masked = b.either_order("Add", scores, b("Where", seen, 0, fill))
            scores = masked if way == "add" else b("Where", seen, scores, fill)
    weights = b.maybe_offer(b("Softmax", scores, axis=-2 if b.chance(0.05) else -1))
    if fills or b.chance(0.2):
        weights = b("Where", b("IsNaN", weights), b.pick(0, 0, 0, 0, 0.25), weights)
    merged = b("Transpose", b("MatMul", weights, v), perm=[0, 2, 1, 3])
    return b.reshape(merged, [batch, queries, heads * size])


STEPS = {activation: 4, norm: 5, softmax: 1, linear: 9, convolution: 9, attention: 4}
