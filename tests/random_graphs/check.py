"""Makes the graph of a seed, compares engines with ONNX Runtime on it, and shrinks a failure."""

import contextlib
import sys

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

import propfan
from random_graphs import gpu_patterns, operators, patterns, real_sizes
from random_graphs.builder import Builder, RejectedError, make_session
from support.emulator import use_device

STEPS = operators.STEPS | patterns.STEPS
# By precision: the size of one rounding error, and the error that is always accepted, relative to the largest result.
ROUNDING = {"model": (1e-6, 1e-4), "fp16": (1e-3, 2e-2)}


def offer_one(b, step):
    for _ in range(50):
        with contextlib.suppress(RejectedError):
            if b.offer(step(b)) in b.values:
                return
    raise AssertionError(f"{step.__name__} never fits")


def generate(seed, largest=None, for_gpu=False):
    """The builder with the seed's graph, and its outputs. With `largest`, tensors have up to so many elements.

    With `for_gpu`, it starts with the pattern of one of the GPU's rewrites.
    """
    if for_gpu:
        b, steps = Builder(seed), STEPS
        offer_one(b, gpu_patterns.STEPS[seed % len(gpu_patterns.STEPS)])
        wanted = len(b.values) - b.pick(1, 1, 0)
    elif largest:
        b, steps = real_sizes.RealBuilder(seed, largest), STEPS | real_sizes.STEPS
        b.offer(real_sizes.first_input(b))
        wanted = b.pick(1, 2, 3, 5)
    else:
        b, steps = Builder(seed), STEPS
        b.offer(b.input(b.pick([b.batch, b.length, b.pick(4, 8)], [b.batch, b.pick(3, 8), b.pick(b.length, 6), 5])))
        wanted = b.pick(3, 6, 10, 16)
    for _ in range(wanted * 5):
        if len(b.values) > wanted:
            break
        with contextlib.suppress(RejectedError):
            b.offer(b.random.choices(list(steps), steps.values())[0](b))
    read = {name for each in b.nodes for name in each.input}
    outputs = [value for value in b.values[:-1] if value.name not in read or b.chance(0.12)]
    return b, [*outputs, b.values[-1]]


def with_constants(model, change):
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    for tensor in copy.graph.initializer:
        tensor.CopyFrom(onnx.numpy_helper.from_array(change(onnx.numpy_helper.to_array(tensor)), tensor.name))
    return copy


def sensitivity(model, inputs, outputs, index, rounding):
    """By output: how far errors of the size of `rounding` in the inputs and weights move it."""
    noise = np.random.default_rng(0)

    def shaken(array):
        if array.dtype != np.float32 or array.size < 2:
            return array
        return (array * (1 + rounding * noise.normal(size=array.shape))).astype(np.float32)

    copy = with_constants(model, shaken)
    with contextlib.suppress(Exception):  # a size that depends on the data may have changed
        results = make_session(copy).run(None, {name: shaken(array) for name, array in inputs.items()})
        pairs = zip(results, outputs, strict=True)
        return {v.name: float(np.max(np.abs(1.0 * r - v.arrays[index]), initial=0)) for r, v in pairs}
    return {}


def in_float64(model, inputs, name):
    """That output from ONNX's own evaluator; None where it cannot. ONNX Runtime sums millions of numbers in float32."""

    def widened(array):
        return array.astype(np.float64) if array.dtype == np.float32 else array

    with contextlib.suppress(Exception):  # such as for a float32 constant in a subgraph
        copy = with_constants(model, widened)
        for each in copy.graph.node:
            for attribute in each.attribute:
                if (each.op_type, attribute.name, attribute.i) == ("Cast", "to", onnx.TensorProto.FLOAT):
                    attribute.i = onnx.TensorProto.DOUBLE
        return ReferenceEvaluator(copy).run([name], {key: widened(array) for key, array in inputs.items()})[0]
    return None


def largest_difference(actual, expected):
    wide = np.float32 if expected.dtype == np.float32 else np.float64
    return float(np.max(np.abs(np.subtract(actual, expected, dtype=wide)), initial=0))


def find_fault(b, outputs, device, precision):
    """What the engine gets wrong, or None."""
    model, input_sets = b.model(outputs)
    rounding, accepted = ROUNDING[precision]
    shapes = {name: array.shape for name, array in input_sets[0].items() if array.size > 0}
    try:
        with use_device(device) as name:
            engine = propfan.build(model, device=name, precision=precision, shapes=shapes, tuning=b.tuning)
            results = [engine.run(inputs) for inputs in input_sets]
    except propfan.Error as error:
        return str(error)
    for index, inputs in enumerate(input_sets):
        for value in outputs:
            actual, expected = results[index][value.name], value.arrays[index]
            where = f"{value.name} with the shapes { {name: array.shape for name, array in inputs.items()} }"
            if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
                return f"{where} is {actual.dtype}{actual.shape}, not {expected.dtype}{expected.shape}"
            error = largest_difference(actual, expected)
            limit = accepted * np.max(np.abs(expected), initial=1) if expected.dtype == np.float32 else 0
            if limit and not error <= limit:
                limit += 10 * sensitivity(model, inputs, outputs, index, rounding).get(value.name, 0)
            if limit and not error <= limit and (exact := in_float64(model, inputs, value.name)) is not None:
                error = largest_difference(actual, exact)
            if not error <= limit:
                return f"{where} is off by {error:.3g}, where {limit:.3g} is allowed"
    return None


def failure_of(seed, devices, precisions=("model",), largest=None, for_gpu=False):
    """The smallest part of the seed's graph that is found to fail, and how; None if all is right."""
    b, outputs = generate(seed, largest, for_gpu)
    for device in devices:
        for precision in precisions:
            if not (first := find_fault(b, outputs, device, precision)):
                continue
            faults = (([value], find_fault(b, [value], device, precision)) for value in b.values)
            smallest, fault = next((pair for pair in faults if pair[1]), (outputs, first))
            return f"seed {seed} on {device} in {precision}: {fault}\n{describe(b.model(smallest)[0])}"
    return None


def log_warnings():
    propfan.set_logger(lambda _, message: print(message, file=sys.stderr), "warning")


def check_seed(*arguments, **options):
    if failure := failure_of(*arguments, **options):
        raise AssertionError(failure)


def describe(model):
    """The graph on few lines, with small constants in place."""
    shown = {}
    for tensor in model.graph.initializer:
        array = onnx.numpy_helper.to_array(tensor)
        is_short = array.size <= (1 if array.dtype.kind == "f" else 8)
        shown[tensor.name] = str(array.tolist()) if is_short else f"{array.dtype}{array.shape}"
    lines = [onnx.helper.printable_value_info(each) for each in model.graph.input]
    for each in model.graph.node:
        attributes = [f"{a.name}={onnx.helper.get_attribute_value(a)}" for a in each.attribute if not a.HasField("g")]
        operands = [shown.get(name, name) for name in each.input]
        lines.append(f"{', '.join(each.output)} = {each.op_type}({', '.join(operands + attributes)})")
    return "\n".join([*lines, "return " + ", ".join(each.name for each in model.graph.output)])
