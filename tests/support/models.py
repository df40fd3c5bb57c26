"""Short ways to write ONNX models and their inputs."""

import itertools
import os
import zlib

import numpy as np
import onnx
from onnx import helper, numpy_helper

OPSET = 21


def _opsets(opset):
    domains = opset if isinstance(opset, dict) else {"": opset}
    return [helper.make_opsetid(domain, version) for domain, version in domains.items()]


def _finish(graph, opset):
    opsets = _opsets(opset)
    version = max(4, helper.find_min_ir_version_for(opsets, ignore_unknown=True))
    return helper.make_model(graph, opset_imports=opsets, ir_version=version)


def _initializers(constants):
    return [numpy_helper.from_array(np.asarray(array), name) for name, array in (constants or {}).items()]


def _value_info(name, description):
    if isinstance(description, np.ndarray | np.generic):
        description = (description.dtype, description.shape)
    dtype, shape = description
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def node(op_type, inputs, outputs, **attributes):
    """`inputs` and `outputs` are lists of names, or strings of names with spaces between them."""
    inputs, outputs = (names.split() if isinstance(names, str) else names for names in (inputs, outputs))
    return helper.make_node(op_type, inputs, outputs, **attributes)


def make_model(nodes, inputs, outputs, constants=None, opset=OPSET):
    """A model of `nodes`.

    `inputs` maps names to (dtype, shape) or to example arrays; a str in a shape is a dynamic size. `outputs` is the
    same, or a list of names whose types are inferred. `constants` maps names to arrays. `opset` is a version, or a
    dict of them by domain.
    """
    typed = isinstance(outputs, dict)
    graph = helper.make_graph(
        nodes,
        "model",
        [_value_info(*item) for item in inputs.items()],
        [_value_info(name, outputs[name]) if typed else helper.make_empty_tensor_value_info(name) for name in outputs],
        _initializers(constants),
    )
    model = _finish(graph, opset)
    if not typed:
        model = onnx.shape_inference.infer_shapes(model)
        del model.graph.value_info[:]
    return model


def node_model(op_type, inputs, outputs=("y",), constants=None, opset=OPSET, **attributes):
    """A model of one node, which takes `inputs` and then `constants`, in order."""
    single = node(op_type, [*inputs, *(constants or {})], list(outputs), **attributes)
    return make_model([single], inputs, outputs, constants, opset)


def parse_model(text, constants=None, opset=OPSET):
    """A model from a graph in ONNX's text syntax, as in "g (float[N] x) => (float[N] y) { y = Relu(x) }"."""
    graph = onnx.parser.parse_graph(text)
    graph.initializer.extend(_initializers(constants))
    return _finish(graph, opset)


_draws = {}


def random_array(*shape, dtype=np.float32, seed=None):
    """Normal floats, integers from 0 to 9, or booleans. Calls differ, but repeat from run to run of a test."""
    if seed is None:
        test = os.environ.get("PYTEST_CURRENT_TEST", "")
        seed = [zlib.crc32(test.encode()), next(_draws.setdefault(test, itertools.count()))]
    generator = np.random.default_rng(seed)
    kind = np.dtype(dtype).kind
    values = generator.integers(0, 2 if kind == "b" else 10, shape) if kind in "biu" else generator.normal(size=shape)
    return np.asarray(values).astype(dtype)
