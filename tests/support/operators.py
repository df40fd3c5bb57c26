"""Checks one operator, with dynamic sizes, against an oracle at several shapes."""

import numpy as np

from support.compare import assert_close, oracle
from support.models import OPSET, make_model, node, random_array


class Dynamic:
    """An input whose values differ from run to run. Axes on which they differ in size are dynamic."""

    def __init__(self, *arrays):
        self.arrays = [np.asarray(array) for array in arrays]

    def description(self, name):
        sizes = zip(*(array.shape for array in self.arrays), strict=True)
        shape = [each[0] if len(set(each)) == 1 else f"{name}_{axis}" for axis, each in enumerate(sizes)]
        return self.arrays[0].dtype, shape


def operator_model(op_type, *operands, outputs=1, opset=OPSET, **attributes):
    """A model of one node, and the inputs of each run. An operand is Dynamic, a constant array, or None for none."""
    names = ["" if operand is None else f"x{index}" for index, operand in enumerate(operands)]
    given = {name: operand for name, operand in zip(names, operands, strict=True) if name}
    dynamic = {name: operand for name, operand in given.items() if isinstance(operand, Dynamic)}
    constants = {name: operand for name, operand in given.items() if name not in dynamic}
    results = [f"y{index}" for index in range(outputs)] if isinstance(outputs, int) else outputs
    if domain := attributes.get("domain"):
        opset = {"": opset, domain: 1}
    inputs = {name: operand.description(name) for name, operand in dynamic.items()}
    single = node(op_type, names, results, **attributes)
    model = make_model([single], inputs, [name for name in results if name], constants, opset)
    runs = zip(*(operand.arrays for operand in dynamic.values()), strict=True)
    return model, [dict(zip(dynamic, arrays, strict=True)) for arrays in runs]


def check_operator(device, op_type, *operands, using="onnxruntime", rtol=1e-4, atol=1e-5, **options):
    """Runs one engine on each set of inputs. `using` names an oracle, or maps the dynamic inputs to the outputs."""
    import propfan

    model, runs = operator_model(op_type, *operands, **options)
    engine = propfan.build(model, device=device)
    assert runs
    for inputs in runs:
        if callable(using):
            results = using(*inputs.values())
            results = results if isinstance(results, tuple) else (results,)
            expected = {port.name: result for port, result in zip(model.graph.output, results, strict=True)}
        else:
            expected = oracle(model, inputs, using)
        assert_close(engine.run(inputs), expected, rtol, atol)
    return engine


def run_operator(device, op_type, *operands, **options):
    """The outputs of the first run, as a list."""
    import propfan

    model, runs = operator_model(op_type, *operands, **options)
    return list(propfan.build(model, device=device).run(runs[0] if runs else {}).values())


def randoms(*shapes, dtype=np.float32):
    """A Dynamic input with random values of each shape."""
    return Dynamic(*(random_array(*shape, dtype=dtype) for shape in shapes))


def integers(low, high, *shape, dtype=np.int64):
    """Random whole numbers from `low` up to but not including `high`."""
    seeds = random_array(4, dtype=np.int64).tolist()
    return np.asarray(np.random.default_rng(seeds).integers(low, high, shape)).astype(dtype)


def regions(count):
    """Random boxes, as two corners."""
    corners = random_array(count, 2) * 3 + 4
    return np.concatenate([corners, corners + np.abs(random_array(count, 2)) * 9], axis=1)
