"""Graphs at the sizes of real models, where indices grow large and kernels take long enough to overlap."""

import math

import numpy as np
import onnx

from random_graphs import patterns
from random_graphs.builder import Builder

WIDTHS = (3, 16, 24, 32, 48, 64, 80, 96, 128, 144, 192, 256, 320, 384, 512, 768, 1024, 1280)
SMALLEST = 50_000
MULTIPLY_ADDS = 200  # that a product may take, for each element of the first input


class RealBuilder(Builder):
    """Two of the three sets of sizes are equal, so that a GPU replays a CUDA graph on other inputs."""

    def __init__(self, seed, largest):
        super().__init__(seed)
        # Evenly by their logarithms, but few above a twentieth of the largest, which would take most of the time.
        low, high = (largest / 20, largest) if self.chance(0.03) else (SMALLEST, max(largest / 20, SMALLEST))
        self.elements = int(low * (high / low) ** self.random.random())
        self.largest_tensor = min(3 * self.elements, largest)
        self.tuning = "if_needed" if self.chance(0.02) else "never"
        self.twice = self.pick(0, 1, 1)
        self.batch = self.varying(self.pick(1, 1, 2, 4, 16), self.pick(1, 2, 3), 0.8)

    def varying(self, first, other, probability):
        sizes = (first, other, other) if self.twice else (first, first, other)
        return sizes if first != other and self.chance(probability) else first

    def _draw(self, shape, dtype):
        if dtype != np.float32:
            return super()._draw(shape, dtype)
        # Several times as fast as normal numbers.
        return np.asarray((self.numbers.random(shape, np.float32) - np.float32(0.5)) * np.float32(3))

    def input(self, dims, dtype=np.float32):
        self.need(math.prod(np.max(dim) for dim in dims) <= self.largest_tensor)
        return super().input(dims, dtype)

    def weights(self, *shape, scale=1.0):
        self.need(all(isinstance(size, int) for size in shape) and math.prod(shape) <= min(self.largest_tensor, 2**22))
        return super().weights(*shape, scale=scale)

    def admit(self, step, operands):
        """Running a step to see its size could fill the memory."""
        for index in (0, 1, 2):
            sized = onnx.ModelProto.FromString(step.SerializeToString())
            del sized.graph.input[:]
            for name, value in operands.items():
                array = value.arrays[index]
                if array.size <= 16:
                    sized.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
                else:
                    element = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
                    sized.graph.input.append(onnx.helper.make_tensor_value_info(name, element, array.shape))
            result = onnx.shape_inference.infer_shapes(sized).graph.output[0]
            count = math.prod(dim.dim_value for dim in result.type.tensor_type.shape.dim)
            self.need(count <= self.largest_tensor)
            node = step.graph.node[0]
            if node.op_type in ("MatMul", "Conv", "ConvTranspose"):
                x, weights = (operands[name].arrays[index] for name in node.input[:2])
                depth = x.shape[-1] if node.op_type == "MatMul" else math.prod(weights.shape[1:])
                self.need(count * depth <= MULTIPLY_ADDS * self.elements)


def first_input(b):
    """A sequence, an image or a volume."""
    batch = int(np.max(b.batch))
    width = b.pick(*[width for width in WIDTHS if width * batch * 8 <= b.elements])
    axes = b.pick(1, 2, 2, 2, 3)
    side = int((b.elements / batch / width) ** (1 / axes))
    side -= side % b.pick(*[step for step in (1, 2, 7, 8, 8, 16, 32) if step <= side])
    b.length = b.varying(side, b.pick(max(side // 2, 1), max(side - 1, 1), max(side - 8, 1)), 0.6 if axes == 1 else 0.3)
    if axes == 1:
        return b.input([b.batch, b.length, width])
    return b.input([b.batch, width, b.length, *[b.pick(side, b.length)] * (axes - 1)])


def is_large(b):
    return lambda value: value.rank > 1 and value.arrays[0].size * 20 > b.elements


def factors(b, number, count):
    """`count` random numbers whose product is `number`."""
    parts, prime = [1] * count, 2
    while number > 1:
        while number % prime and prime * prime <= number:
            prime += 1
        factor = number if number % prime else prime
        parts[b.random.randrange(count)] *= factor
        number //= factor
    return parts


def regroup(b, x):
    """Cuts some neighbouring axes anew, at places that need not agree with the old ones."""
    first = b.random.randrange(x.rank)
    end = b.random.randint(first + 1, x.rank)
    sizes = [math.prod(array.shape[first:end]) for array in x.arrays]
    common = math.gcd(*sizes)
    b.need(common > 0)
    parts = factors(b, common, b.random.randint(1, max(min(4, 6 - x.rank + end - first), 1)))
    if len(set(sizes)) > 1 or b.chance(0.2):
        parts[b.pick(0, 0, b.random.randrange(len(parts)))] = -1
    # A size is read from `x` itself, which is no value that other steps may read.
    kept = [dim if isinstance(dim, int) else b("Shape", x, start=i, end=i + 1) for i, dim in enumerate(x.dims)]
    dims = [*kept[:first], *parts, *kept[end:]]
    if all(isinstance(dim, int) for dim in dims):
        return b("Reshape", x, b.ints(dims))
    return b("Reshape", x, b("Concat", *(b.ints([dim]) if isinstance(dim, int) else dim for dim in dims), axis=0))


def shift(b, x):
    """Moves elements along an axis: a padding, a roll, a reversal or a stride."""
    axis = b.random.randrange(x.rank)
    amount, far = b.pick(1, 2, 3, 4, 8), 2**62

    def part(start, end, step=1):
        return b("Slice", x, *(b.ints([number]) for number in (start, end, axis, step)))

    way = b.pick("pad", "roll", "reverse", "stride", "crop")
    if way == "pad":
        return b("Pad", x, b.ints([b.pick(0, amount), b.pick(0, amount)]), None, b.ints([axis]))
    if way == "roll":
        return b("Concat", part(amount, far), part(0, amount), axis=axis)
    b.need(way == "reverse" or all(array.shape[axis] > amount for array in x.arrays))
    return (
        part(-1, -far, -1) if way == "reverse" else part(amount - 1, far, 2) if way == "stride" else part(amount, far)
    )


def movement_chain(b):
    x = b.take(is_large(b))
    for _ in range(b.pick(2, 2, 3, 4, 6)):
        x = regroup(b, x)
        if b.chance(0.2):
            x = shift(b, x)
        x = b("Transpose", x, perm=b.random.sample(range(x.rank), x.rank))
    return b("Neg", x) if b.chance(0.5) else x


def patches(b):
    """An image unfolded into patches, normalised and folded back."""
    x = b.take(lambda value: is_large(b)(value) and value.rank == 4)
    _, channels, height, width = x.dims
    b.need(all(isinstance(size, int) for size in (channels, height, width)))
    side = b.pick(*[side for side in (1, 2, 4, 7, 8) if height % side == width % side == 0])
    count = height * width // side**2

    def move(value, shape, order):
        return b("Transpose", b("Reshape", value, b.ints(shape)), perm=order)

    y = move(x, [-1, side, width // side, side], [0, 2, 1, 3])
    y = b("Reshape", move(y, [-1, channels, count, side**2], [0, 3, 2, 1]), b.ints([-1, count, channels]))
    y = b("LayerNormalization", y, b.weights(channels), epsilon=1e-2)
    y = move(move(y, [-1, side**2, count, channels], [0, 3, 2, 1]), [-1, width // side, side, side], [0, 2, 1, 3])
    y = b("Reshape", y, b.ints([-1, channels, height, width]))
    return b("Conv", y, b.weights(8, channels, 1, 1, scale=channels**-0.5)) if b.chance(0.5) else y


def group_norm(b):
    """As PyTorch exports it, most often between convolutions."""
    x = b.take(lambda value: is_large(b)(value) and value.rank > 2 and isinstance(value.dims[1], int))
    channels, ones = x.dims[1], [1] * (x.rank - 2)

    def mixed(value):
        return b("Conv", value, b.weights(channels, channels, *ones, scale=channels**-0.5)) if b.chance(0.6) else value

    groups = b.pick(*[groups for groups in (1, 2, 8, 32, channels) if channels % groups == 0])
    x = mixed(x)
    y = b("Reshape", x, b.ints([0, groups, -1]))
    y = b("InstanceNormalization", y, b.constant(np.ones(groups)), b.constant(np.zeros(groups)), epsilon=1e-2)
    y = b("Add", b("Mul", b("Reshape", y, b("Shape", x)), b.weights(channels, *ones)), b.weights(channels, *ones))
    return mixed(b("Mul", y, b("Sigmoid", y)))


def computed_bias(b):
    """A product whose bias the kernel before it computes."""
    x = b.take(lambda value: is_large(b)(value) and value.rank in (2, 3, 4))
    is_conv = x.rank == 4
    depth, width = x.dims[1 if is_conv else -1], b.pick(16, 24, 64, 200, 256)
    b.need(isinstance(depth, int))
    bias = b(b.pick("ReduceMax", "ReduceMean"), b.input([b.pick(1, 64, 512), width]), b.ints([0]), keepdims=0)
    if is_conv:
        y = b("Conv", x, b.weights(width, depth, 1, 1, scale=depth**-0.5), bias)
    else:
        y = b.either_order("Add", b("MatMul", x, b.weights(depth, width, scale=depth**-0.5)), bias)
    return patterns.epilogue(b, y, 1 if is_conv else -1)


def sum_of_products(b):
    """With one row, the one product is the other's bias."""
    rows, width = b.pick(1, 1, 4, b.batch), b.pick(64, 256, 1000)
    first, second = (patterns.project(b, b.input([rows, b.pick(64, 256, 1024)]), width) for _ in range(2))
    return patterns.epilogue(b, b("Add", first, second), -1)


STEPS = {movement_chain: 70, patches: 15, group_norm: 15, computed_bias: 20, sum_of_products: 5}
