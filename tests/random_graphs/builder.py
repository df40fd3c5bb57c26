"""Builds a graph while running it, node by node and at several sizes, so that no shape rule has to be repeated here."""

import dataclasses
import random

import numpy as np
import onnxruntime
from onnx import helper

from support import make_model, node

OPSET = 20


class RejectedError(Exception):
    """The step that is being built does not fit its operands."""


@dataclasses.dataclass(eq=False)
class Value:
    name: str
    arrays: list  # one for each set of sizes
    exact: bool  # every implementation gives the same bits, so comparisons of it agree too

    @property
    def dtype(self):
        return self.arrays[0].dtype

    @property
    def rank(self):
        return self.arrays[0].ndim

    @property
    def dims(self):
        """For each axis an int, or the tuple of its sizes if they differ."""
        sizes = zip(*(array.shape for array in self.arrays), strict=True)
        return [size[0] if len(set(size)) == 1 else size for size in sizes]


def make_session(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


EXACT_OPERATORS = {
    *("Transpose", "Reshape", "Unsqueeze", "Squeeze", "Slice", "Concat", "Expand", "Gather", "GatherND", "Pad", "Tile"),
    *("GatherElements", "Split", "Where", "Neg", "Abs", "Relu", "Min", "Max", "Cast", "Flatten", "Trilu", "TopK"),
}


class Builder:
    """The first set of sizes is the one that engines are tuned for."""

    largest_tensor = 20_000
    tuning = "if_needed"

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.numbers = np.random.default_rng(seed)
        self.nodes, self.inputs, self.constants = [], {}, {}
        self.values = []  # what later steps may read
        self.aliases = {}  # dims that bear the name of another, which is no promise that they are equal
        self.count = 0
        batch = (self.pick(1, 1, 2, 4), self.pick(2, 3), self.pick(1, 1, 5, 0))
        length = (self.pick(4, 6, 8), self.pick(3, 7, 11), self.pick(1, 2, 9))
        self.batch, self.length = (
            size if self.chance(0.8) and len(set(size)) > 1 else size[0] for size in (batch, length)
        )
        self.named = self.chance(0.7)

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, probability):
        return self.random.random() < probability

    def need(self, condition):
        if not condition:
            raise RejectedError

    def _name(self):
        self.count += 1
        return f"v{self.count}"

    def _dim_name(self, dim):
        return "d" + "_".join(map(str, np.ravel(self.aliases.get(dim, dim)))) if self.named else None

    def _draw(self, shape, dtype):
        if dtype == np.bool_:
            return np.asarray(self.numbers.random(shape) < 0.7)
        return np.asarray(self.numbers.normal(size=shape) * (1 if dtype == np.float32 else 3)).astype(dtype)

    def input(self, dims, dtype=np.float32):
        shapes = [[size if isinstance(size, int) else size[i] for size in dims] for i in range(3)]
        value = Value(self._name(), [self._draw(shape, dtype) for shape in shapes], exact=True)
        names = [dim if isinstance(dim, int) else self._dim_name(dim) for dim in dims]
        self.inputs[value.name] = (value, names)
        return value

    def constant(self, array, dtype=None):
        array = np.asarray(array, dtype)
        value = Value(self._name(), [array.astype(np.float32) if array.dtype == np.float64 else array] * 3, exact=True)
        self.constants[value.name] = value.arrays[0]
        return value

    def weights(self, *shape, scale=1.0):
        self.need(all(isinstance(size, int) and size > 0 for size in shape))
        return self.constant(self.numbers.normal(size=shape) * scale)

    def ints(self, numbers):
        return self.constant(numbers, np.int64)

    def size(self, dim):
        """A dim as a tensor of one element, read from the shape of some value where it is dynamic."""
        if isinstance(dim, int):
            return self.ints([dim])
        owners = [value for value in [*self.values, *(v for v, _ in self.inputs.values())] if dim in value.dims]
        self.need(owners)
        owner = self.pick(*owners)
        axis = owner.dims.index(dim)
        return self("Shape", owner, start=axis, end=axis + 1)

    def shape(self, dims):
        if all(isinstance(dim, int) for dim in dims):
            return self.ints(dims)
        return self("Concat", *map(self.size, dims), axis=0)

    def reshape(self, x, dims):
        # ONNX reads a size that turns out to be 0 as "keep this axis", where Propfan takes a computed size as it is.
        self.need(-1 not in dims or not any(isinstance(dim, tuple) and 0 in dim for dim in dims))
        return self("Reshape", x, self.shape(dims), allowzero=0 if -1 in dims else 1)

    def count_to(self, dim):
        return self("Range", self.ints(0), self("Squeeze", self.size(dim)), self.ints(1))

    def either_order(self, op_type, a, b):
        return self(op_type, *self.pick((a, b), (b, a)))

    def __call__(self, op_type, *operands, results=1, captures=(), **attributes):
        """Adds a node. A plain number is a float32 constant, and None an input that is left out."""
        operands = [self.constant(x, np.float32) if isinstance(x, int | float) else x for x in operands]
        outputs = [self._name() for _ in range(results)]
        new = node(op_type, [x.name if x else "" for x in operands], outputs, **attributes)
        given = {x.name: x for x in [*operands, *captures] if x}
        types = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), None)
            for name, x in given.items()
        ]
        graph = helper.make_graph([new], "step", types, [helper.make_empty_tensor_value_info(name) for name in outputs])
        step = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=9)
        self.admit(step, given)
        try:
            session = make_session(step)
            runs = [session.run(None, {name: x.arrays[i] for name, x in given.items()}) for i in range(3)]
        except Exception as error:  # ONNX Runtime's errors have no common class
            raise RejectedError from error
        self.need(all(array.size <= self.largest_tensor for run in runs for array in run))
        self.nodes.append(new)
        values = []
        for name, arrays in zip(outputs, zip(*runs, strict=True), strict=True):
            self.need(len({array.ndim for array in arrays}) == 1)
            exact = op_type == "Shape" or all(x.exact for x in given.values())
            values.append(
                Value(name, list(arrays), exact and (arrays[0].dtype.kind != "f" or op_type in EXACT_OPERATORS))
            )
        return values[0] if results == 1 else values

    def admit(self, step, operands):
        """May reject a model of one node before it is run."""

    def offer(self, value):
        """Lets later steps read a value and the graph return it, if its numbers are moderate."""
        if all(array.min(initial=0) > -100 and array.max(initial=0) < 100 for array in value.arrays):
            self.values.append(value)
        return value

    def maybe_offer(self, value):
        """For the inside of a pattern: a second reader there makes a near miss."""
        return self.offer(value) if self.chance(0.06) else value

    def take(self, wanted=lambda value: True, dtype=np.float32):
        """An earlier value, most often a recent one."""
        found = [value for value in self.values if dtype in (None, value.dtype) and wanted(value)]
        self.need(found)
        return found[-1] if self.chance(0.6) else self.pick(*found)

    def sometimes_one(self, dim):
        sizes = [dim] * 3 if isinstance(dim, int) else list(dim)
        sizes[self.pick(0, 1, 1, 2)] = 1
        if self.chance(0.5):
            self.aliases[tuple(sizes)] = dim
        return tuple(sizes)

    def partner(self, x):
        """A value that broadcasts to the shape of `x`."""

        def fits(other):
            return other.rank <= x.rank and all(
                a in (b, 1) for a, b in zip(other.dims[::-1], x.dims[::-1], strict=False)
            )

        if self.chance(0.5):
            return self.take(fits, x.dtype)
        dims = [1 if self.chance(0.3) else dim for dim in x.dims[self.random.randint(0, x.rank) :]]
        if self.chance(0.1):  # a size that is a broadcast 1 in some runs only
            dims = [dim if self.chance(0.5) else self.sometimes_one(dim) for dim in dims]
        if self.chance(0.5):
            return self.input(dims, x.dtype)
        return self.constant(self._draw([dim if isinstance(dim, int) else 1 for dim in dims], x.dtype))

    def model(self, outputs):
        """The nodes that `outputs` need as a model, and its inputs for each set of sizes."""
        needed, nodes = {value.name for value in outputs}, []
        for each in reversed(self.nodes):
            if needed.intersection(each.output):
                nodes.insert(0, each)
                inner = [name for a in each.attribute for step in a.g.node for name in step.input]
                needed.update(each.input, inner)
        inputs = {name: pair for name, pair in self.inputs.items() if name in needed}
        model = make_model(
            nodes,
            {name: (value.dtype, names) for name, (value, names) in inputs.items()},
            {value.name: (value.dtype, [None] * value.rank) for value in outputs},
            {name: array for name, array in self.constants.items() if name in needed},
            OPSET,
        )
        return model, [{name: value.arrays[i] for name, (value, _) in inputs.items()} for i in range(3)]
