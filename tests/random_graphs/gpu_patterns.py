"""What the GPU's own rewrites look for. Each step makes its inputs, since those rewrites want particular sizes."""

import math

import numpy as np

from random_graphs import patterns


def dense(b, x, width):
    return b("MatMul", x, b.weights(x.dims[-1], width, scale=x.dims[-1] ** -0.5))


def image(b, channels, axes):
    """Its first spatial size is dynamic, so no convolution is too small to be rewritten."""
    first = (b.pick(7, 8), b.pick(9, 10), 11) if axes < 3 else (4, 5, 6)
    return b.offer(b.input([b.pick(1, 2), channels, first, *(b.pick(4, 5, 6, 8) for _ in range(axes - 1))]))


def sliding(b, axes, kernels, strides):
    kernel = [b.pick(*kernels) for _ in range(axes)]
    pads = [b.pick(0, size // 2, size // 2) for size in kernel * 2]
    dilations = [b.pick(*[1] * 9, 2) for _ in kernel]
    return kernel, {"strides": [b.pick(*strides) for _ in kernel], "pads": pads, "dilations": dilations}


def convolve(b, x, kernels=(1, 3, 3), strides=(1,), filters=None):
    kernel, options = sliding(b, x.rank - 2, kernels, strides)
    filters, channels = filters or b.pick(4, 8, 16), x.dims[1]
    weights = b.weights(filters, channels, *kernel, scale=(channels * math.prod(kernel)) ** -0.5)
    return b("Conv", x, weights, b.pick(None, b.weights(filters)), **options)


def awkward_convolution(b):
    """On few or odd channels, and pointwise along some axes."""
    axes = b.pick(1, 2, 2, 3)
    x = image(b, b.pick(1, 2, 3, 3, 5, 9, 13), axes)
    return patterns.epilogue(b, convolve(b, x, (1, 2, 3, 3, 4, 7) if axes < 3 else (1, 1, 3), (1, 2, 2, 3)), 1)


def transposed_convolution(b):
    axes, groups = b.pick(1, 2, 2, 3), b.pick(1, 1, 1, 2)
    x = image(b, 8, axes)
    kernel, options = sliding(b, axes, (1, 2, 3, 4, 5) if axes < 3 else (2, 3), (1, 2, 2, 3))
    extra = [b.random.randrange(stride) for stride in options["strides"]]
    weights = b.weights(8, b.pick(1, 2, 4), *kernel, scale=0.2)
    return patterns.epilogue(b, b("ConvTranspose", x, weights, group=groups, output_padding=extra, **options), 1)


def upsampled_convolution(b):
    x = image(b, 32, b.pick(1, 2))
    scales = b.constant(np.float32([1, 1, *(b.pick(1, 2, 2, 2, 3, 1.5) for _ in x.dims[2:])]))
    large = b("Resize", x, None, scales, nearest_mode="floor", coordinate_transformation_mode="asymmetric")
    return patterns.epilogue(b, convolve(b, b.maybe_offer(large), (2, 3, 3, 5), (*[1] * 7, 2)), 1)


def norm_over_space(b):
    x = convolve(b, image(b, b.pick(2, 8), b.pick(1, 2)), filters=8)
    groups = b.pick(1, 2, 8, 8)
    grouped = x if groups == 8 else b("Reshape", x, b.ints([0, groups, -1]))
    y = b("InstanceNormalization", grouped, b.weights(groups), b.weights(groups), epsilon=1e-2)
    return patterns.epilogue(b, b("Reshape", y, b("Shape", b.maybe_offer(x))), 1)


def short_reduction(b):
    x = convolve(b, image(b, 8, 2))
    if b.chance(0.5):
        y = b(b.pick("ReduceSum", "ReduceMean", "ReduceMax"), x, b.ints([b.pick(0, 1, 3, 3)]))
    else:
        # Where no window fits, ONNX Runtime departs from the specification.
        b.need(all(min(array.shape[2:]) > 1 for array in x.arrays))
        y = b(b.pick("MaxPool", "AveragePool"), x, kernel_shape=[2, 2], strides=[2, b.pick(2, 2, 1)])
    return patterns.activation(b, y)


def tiled_transpose(b):
    x = b.offer(b.input([b.batch, b.pick(11, 12, 33, (12, 40, 3)), b.pick(12, 20, 70)]))
    y = b("Transpose", b.maybe_offer(patterns.activation(b, x)), perm=b.pick([0, 2, 1], [2, 0, 1]))
    return b.either_order("Add", y, b.partner(y))


def shifted_windows(b):
    """A roll and a partition into windows between a norm and a product."""
    x = b.offer(b.input([b.pick(1, 2), 4, 8, 16]))
    y = b.maybe_offer(b("LayerNormalization", x, b.weights(16), b.weights(16), epsilon=1e-2))
    for axis in b.pick([], [1], [1, 2], [3]):
        parts = [b("Slice", y, b.ints([start]), b.ints([end]), b.ints([axis])) for start, end in [(1, 99), (0, 1)]]
        y = b("Concat", *parts, axis=axis)
    y = b("Transpose", b.reshape(y, [-1, 2, 2, 4, 2, 16]), perm=[0, 1, 3, 2, 4, 5])
    return dense(b, b.reshape(y, [-1, 4, 16]), 24)


def rotary_after_a_norm(b):
    x = b.offer(b.input([b.pick(1, 2), b.length, 16]))
    batch, length, _ = x.dims
    y = b("LayerNormalization", b.reshape(dense(b, x, 32), [batch, length, 2, 16]), b.weights(16), epsilon=1e-2)
    y = b.maybe_offer(b("Transpose", y, perm=[0, 2, 1, 3]))
    first, second = b("Split", y, axis=-1, num_outputs=2, results=2)
    turned = b("Concat", b("Neg", second), b.pick(first, first, first, second), axis=-1)
    angles = b("Transpose", b.input([16, length]))
    return b("Add", b("Mul", y, b("Cos", angles)), b("Mul", turned, b("Sin", angles)))


def gate(b):
    x = b.offer(b.input([b.batch, b.length, 16]))
    width = b.pick(32, 64, 24)
    if b.chance(0.5):
        halves = b("Split", patterns.project(b, x, 2 * width), axis=-1, num_outputs=2, results=2)
    else:
        halves = [patterns.project(b, x, width) for _ in range(2)]
    gated, other = b.random.sample([b.maybe_offer(half) for half in halves], 2)
    return patterns.epilogue(b, b.either_order("Mul", patterns.activation(b, gated), other), -1)


def looked_up_scores(b):
    """Relative positions, as a product with a shared operand and a GatherElements."""
    x = b.offer(b.input([b.batch, 2, b.length, 8]))
    batch, _, length, _ = x.dims
    scores = b("MatMul", x, b("Expand", b.input([1, 2, 8, 6]), b.shape([batch, 2, 8, 6])))
    distances = b("Sub", b("Unsqueeze", b.count_to(length), b.ints([1])), b.count_to(length))
    places = b("Clip", b("Add", distances, b.ints(3)), b.ints(0), b.ints(5))
    return b("GatherElements", scores, b("Expand", places, b.shape([batch, 2, length, length])), axis=-1)


def attention_with_a_score_function(b):
    """A soft cap, a computed bias and a window, with heads of any size."""
    length, size = b.pick(b.length, (20, 70, 5), 49), b.pick(8, 12, 20, 32)
    q, k, v = (b.offer(b.input([1, 2, length, size])) for _ in range(3))
    scores = b("Mul", b("MatMul", q, b("Transpose", k, perm=[0, 1, 3, 2])), size**-0.5)
    if b.chance(0.5):
        scores = b("Mul", b.maybe_offer(b("Tanh", b("Div", scores, 2))), patterns.nearly(b, 2))
    if b.chance(0.4):
        scores = b("Add", scores, b("Add", b.input([1, 2, length, 1]), b.input([1, 2, 1, length])))
    if b.chance(0.4) and isinstance(length, int):
        scores = b("Add", scores, b.weights(2, length, length))
    if b.chance(0.7):
        distances = b("Sub", b("Unsqueeze", b.count_to(length), b.ints([1])), b.count_to(length))
        is_near = b("LessOrEqual", b("Abs", b("Sub", distances, b.ints(b.pick(0, 2)))), b.ints(b.pick(2, 9)))
        scores = b("Add", scores, b("Where", is_near, b.pick(0, 0, 0.5), b.pick(-math.inf, patterns.LOWEST, -5)))
    return b("MatMul", b("Softmax", scores), v)


def siblings(b):
    """Two results of element-wise work on one value, both of which are stored."""
    x = dense(b, b.offer(b.input([b.batch, b.length, 8])), 16)
    first = b.offer(patterns.activation(b, x))
    b.offer(dense(b, first, 8))
    return b.either_order("Mul", b.pick(x, first), b.partner(x))


def grouped_convolution(b):
    groups, each, filters = b.pick(2, 3, 5), b.pick(1, 1, 2, 4, 8, 24, 40), b.pick(1, 2, 3, 4, 8, 24)
    x = image(b, groups * each, b.pick(1, 2, 2))
    kernel, options = sliding(b, x.rank - 2, (1, 3, 3, 5), (1, 1, 2))
    weights = b.weights(groups * filters, each, *kernel, scale=(each * math.prod(kernel)) ** -0.5)
    return patterns.epilogue(b, b("Conv", x, weights, group=groups, **options), 1)


def tiny_products(b):
    rows, depth, columns = b.pick(1, 9, b.length), b.pick(1, 3, 9, 16, 17), b.pick(1, 4, 32)
    x = b.offer(b.input([b.batch, 3, rows, depth]))
    other = b.pick(b.weights(depth, columns), b.input([b.pick(1, b.batch), 3, depth, columns]))
    return patterns.activation(b, b("MatMul", b.maybe_offer(patterns.activation(b, x)), other))


def final_interpolation(b):
    x = b.maybe_offer(convolve(b, image(b, 8, 2), filters=b.pick(3, 8, 21)))
    scales = b.constant(np.float32([1, 1, b.pick(1, 2, 4), b.pick(0.5, 2, 4)]))
    return b("Resize", x, None, scales, mode=b.pick("linear", "linear", "cubic"))


def reflected_activation(b):
    x = b.maybe_offer(patterns.activation(b, image(b, 4, 1)))
    return b("Pad", x, b.ints([0, 0, b.pick(0, 1, 3), 0, 0, 1]), mode=b.pick("reflect", "edge"))


def summed_broadcast(b):
    """Each axis is in one operand or in both."""
    sizes = [b.batch, *(b.pick(2, 16, 17) for _ in range(3))]
    lacking = b.random.sample(range(4), 2)
    x, y = (b.offer(b.input([1 if axis == own else size for axis, size in enumerate(sizes)])) for own in lacking)
    axes = b.pick(*([axis] for axis in range(4) if axis not in lacking), [1, 3])
    return b("ReduceSum", b.maybe_offer(b("Mul", x, y)), b.ints(axes), keepdims=b.pick(0, 1))


def odd_channels(b):
    """Between two products, with work that keeps the channels apart, or does not."""
    channels = b.pick(9, 12, 21)
    x = convolve(b, image(b, 8, b.pick(1, 2)), filters=channels)
    spatial = list(range(2, x.rank))
    steps = [
        lambda x: patterns.activation(b, x),
        lambda x: b("Conv", x, b.weights(channels, 1, *[1 for _ in spatial]), group=channels),
        lambda x: b("Add", x, convolve(b, x, (1,), filters=channels)),
        lambda x: b("Mul", x, b("ReduceMean", x, b.ints(b.pick([1], spatial)))),
        lambda x: b("Sub", x, b("Softmax", x, axis=1)),
        lambda x: b("Concat", x, patterns.activation(b, x), axis=b.pick(0, 2)),
    ]
    for step in b.random.sample(steps, 3):
        x = b.maybe_offer(step(x))
    return convolve(b, x, (1, 2))


def large_pool(b):
    axes = b.pick(2, 3)
    kernel = [b.pick(5, 7) if axes == 2 else 3 for _ in range(axes)]
    pads = [size // 2 for size in kernel * 2]
    return b("MaxPool", image(b, 8, axes), kernel_shape=kernel, pads=pads, strides=[b.pick(1, 1, 1, 2)] * axes)


def joined_channels(b):
    """Layers that read Concats of earlier results, or some of their channels."""
    axes = b.pick(1, 2, 2)

    def layer(x, filters):
        size = b.pick(1, 3)
        weights = b.weights(filters, x.dims[1], *[size] * axes, scale=(x.dims[1] * size**axes) ** -0.5)
        return b("Conv", x, weights, pads=[size // 2] * 2 * axes)

    def joined():
        start = b.random.randrange(len(parts))
        return b("Concat", *(parts[start:] if b.chance(0.7) else b.random.choices(parts, k=3)), axis=1)

    parts = [layer(image(b, 8, axes), 16)]
    steps = [
        lambda x: patterns.activation(b, layer(joined(), b.pick(8, 16))),
        lambda x: b("Add", x, layer(x, x.dims[1])),
        lambda x: b("MaxPool", x, kernel_shape=[3] * axes, pads=[1] * 2 * axes),
        lambda x: layer(b("Slice", x, b.ints([x.dims[1] - 8]), b.ints([99]), b.ints([1])), 8),
    ]
    for step in b.random.choices(steps, k=4):
        parts.append(b.maybe_offer(step(b.pick(*parts))))
    return layer(b("Concat", *parts, axis=1), 8)


STEPS = (
    *(awkward_convolution, awkward_convolution, transposed_convolution, upsampled_convolution, norm_over_space),
    *(short_reduction, tiled_transpose, shifted_windows, rotary_after_a_norm, gate, looked_up_scores),
    *(attention_with_a_score_function, siblings, odd_channels, odd_channels, large_pool, joined_channels),
    *(grouped_convolution, tiny_products, final_interpolation, reflected_activation, summed_broadcast),
)
