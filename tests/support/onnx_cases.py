"""Finds and reads the backend tests that come with ONNX."""

import os
from pathlib import Path

import onnx
from onnx import numpy_helper

SUITES = ("node", "pytorch-converted", "pytorch-operator", "simple")

DATA = Path(os.environ.get("PROPFAN_ONNX_TEST_DATA") or Path(onnx.__file__).parent / "backend/test/data")
"""The folder that holds the suites. The variable is for environments whose `onnx` is not version 1.22."""


def case_names():
    """Such as "node/test_abs"."""
    return sorted(f"{suite}/{model.parent.name}" for suite in SUITES for model in (DATA / suite).glob("*/model.onnx"))


def _read(path, type_proto):
    message, convert = {
        "tensor_type": (onnx.TensorProto, numpy_helper.to_array),
        "sequence_type": (onnx.SequenceProto, numpy_helper.to_list),
        "optional_type": (onnx.OptionalProto, numpy_helper.to_optional),
    }[type_proto.WhichOneof("value")]
    return convert(message.FromString(path.read_bytes()))


def data_sets(folder):
    """Yields the inputs and the expected outputs, by name, of each data set beside the model in `folder`."""
    graph = onnx.load(folder / "model.onnx", load_external_data=False).graph
    constants = {tensor.name for tensor in graph.initializer}
    ports = {"input": [port for port in graph.input if port.name not in constants], "output": graph.output}
    for data in sorted(folder.glob("test_data_set_*")):
        yield tuple(
            {port.name: _read(data / f"{side}_{index}.pb", port.type) for index, port in enumerate(ports[side])}
            for side in ports
        )
