"""Writes the weights and sizes that an `onnxruntime.SessionOptions` overrides into the model.

That class cannot be asked what was added to it. So ONNX Runtime is given a probe: a model with no nodes that has the
real one's names for weights and dimensions. What comes out changed was overridden.
"""

import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from propfan._descriptions import Port
from propfan._error import Error
from propfan._protobuf import Message, edited, field, nested, split

# Field numbers from onnx.proto.
_GRAPH = 7  # of a model
_NODE, _INITIALIZER, _INPUT, _OUTPUT, _SPARSE_INITIALIZER = 1, 5, 11, 12, 15  # of a graph
_SUBGRAPHS = (_NODE, 5, 6)
_INPUT_DIMENSIONS = (_GRAPH, _INPUT, 2, 1, 2, 1)
_TENSOR_NAME = 8
_FLOAT = 1

_PLACEHOLDER_SHAPE = [0, 0, 0]
_LOCATION = field(1, b"location")  # the key under which a tensor names its file
_DENOTATIONS = (
    b"DATA_BATCH DATA_CHANNEL DATA_TIME DATA_FEATURE FILTER_IN_CHANNEL FILTER_OUT_CHANNEL FILTER_SPATIAL".split()
)

_lock = threading.Lock()


def is_session_options(options: object) -> bool:
    return "onnxruntime" in sys.modules and isinstance(options, sys.modules["onnxruntime"].SessionOptions)


def with_overrides(model: bytes, options: Any) -> bytes | None:
    """None if the options override nothing in the model."""
    try:
        names = sorted({name for graph in nested(model, [_GRAPH]) for name in _weight_names(graph)})
        dimensions = sorted(set(map(bytes, nested(model, _INPUT_DIMENSIONS))))
    except (ValueError, RecursionError):
        return None  # `build` says what is wrong with it
    weights, sizes = _ask(options, names, dimensions)
    if _LOCATION in model:
        _refuse_files_in_memory(options)
    if not weights and not sizes:
        return None
    resized = edited(model, _INPUT_DIMENSIONS, lambda dimension: sizes.get(bytes(dimension), dimension))
    return bytes(edited(resized, [_GRAPH], lambda graph: _with_weights(graph, weights)))


def refuse_sizes_for_engine(inputs: Sequence[Port], options: Any) -> None:
    """An engine's dimensions cannot change. It keeps their names but not their denotations, so all of ONNX's count."""
    sizes = [size for port in inputs for size in port.shape or () if not isinstance(size, int)]
    labels = {field(2, name.encode(errors="replace")): name for name in sizes if name}
    labels |= {field(3, denotation): denotation.decode() for denotation in _DENOTATIONS if sizes}
    if overridden := [labels[dimension] for dimension in _ask(options, [], list(labels))[1]]:
        advice = "pass the ONNX model, or leave the override out"
        raise Error(
            "unsupported", f"cannot apply sess_options: a built engine's {overridden[0]!r} cannot be fixed; {advice}"
        )


def external_data_folder(options: Any) -> str | None:
    """Where the options have a model look for its external data."""
    try:
        return str(options.get_session_config_entry("session.model_external_initializers_file_folder_path"))
    except RuntimeError:
        return None


def _refuse_files_in_memory(options: Any) -> None:
    """With such files, ONNX Runtime reads no others. So it fails on an empty weight that is stored anywhere else."""
    external = field(13, _LOCATION + field(2, b".")) + field(14, 1)
    weight = field(1, 0) + field(2, _FLOAT) + field(_TENSOR_NAME, b".") + external
    try:
        _open(_model(field(2, b"probe") + field(_INITIALIZER, weight) + field(_OUTPUT, field(1, b"."))), options)
    except Exception as error:  # those of ONNX Runtime have no narrower base
        if "FromFilesInMemory" in str(error):
            advice = "in place of add_external_initializers_from_files_in_memory, pass external_data_dir"
            raise Error("unsupported", f"cannot apply sess_options; {advice}") from None


def _weight_name(number: int, value: int | memoryview) -> str:
    """Of a graph's field, if it is an initializer or a Constant node, which ONNX Runtime takes for one."""
    if isinstance(value, int):
        return ""
    paths = {_INITIALIZER: [_TENSOR_NAME], _SPARSE_INITIALIZER: [1, _TENSOR_NAME]}
    path = [2] if number == _NODE and b"Constant" in map(bytes, nested(value, [4])) else paths.get(number)
    # A name that is not UTF-8 cannot have been given to the options.
    return str(next(nested(value, path), b""), errors="replace") if path else ""


def _weight_names(graph: Message) -> Iterator[str]:
    yield from filter(None, (_weight_name(number, value) for number, value, _ in split(graph)))
    for subgraph in nested(graph, _SUBGRAPHS):
        yield from _weight_names(subgraph)


def _with_weights(graph: Message, weights: Mapping[str, bytes]) -> bytes:
    graph = edited(graph, _SUBGRAPHS, lambda subgraph: _with_weights(subgraph, weights))
    parts = ((_weight_name(number, value), whole) for number, value, whole in split(graph))
    return b"".join(field(_INITIALIZER, weights[name]) if name in weights else whole for name, whole in parts)


def _tensor(name: str, element_type: int, shape: Sequence[int], data: bytes) -> bytes:
    sizes = b"".join(field(1, size) for size in shape)
    return sizes + field(2, element_type) + field(_TENSOR_NAME, name.encode()) + field(9, data)


def _probe(names: Sequence[str], inputs: Mapping[str, bytes]) -> bytes:
    """Each weight is an output. Each input has no elements, and one of the dimensions as its second."""
    parts = [field(2, b"probe")]
    for name, dimension in inputs.items():
        tensor_type = field(1, _FLOAT) + field(2, field(1, field(1, 0)) + field(1, dimension))
        parts.append(field(_INPUT, field(1, name.encode()) + field(2, field(1, tensor_type))))
    for name in names:
        parts.append(field(_INITIALIZER, _tensor(name, _FLOAT, _PLACEHOLDER_SHAPE, b"")))
        parts.append(field(_OUTPUT, field(1, name.encode())))
    return _model(b"".join(parts))


def _model(graph: bytes) -> bytes:
    ir_version, opset = field(1, 8), field(8, field(2, 17))
    return ir_version + opset + field(_GRAPH, graph)


def _open(probe: bytes, options: Any) -> Any:
    """Without the options that would have it write files."""
    with _lock:
        before = options.optimized_model_filepath, options.enable_profiling
        options.optimized_model_filepath, options.enable_profiling = "", False
        try:
            start = sys.modules["onnxruntime"].InferenceSession
            return start(probe, options, providers=["CPUExecutionProvider"], enable_fallback=False)
        finally:
            options.optimized_model_filepath, options.enable_profiling = before


def _ask(
    options: Any, names: Sequence[str], dimensions: Sequence[bytes]
) -> tuple[dict[str, bytes], dict[bytes, bytes]]:
    """The new TensorProto for each overridden name, and the new Dimension for each overridden one."""
    unused = "_" * (1 + max(map(len, names), default=0))
    inputs = {f"{unused}{index}": dimension for index, dimension in enumerate(dimensions)}
    outputs = [*names, unused]  # a model needs one
    try:
        session = _open(_probe(outputs, inputs), options)
        sizes = {port.name: port.shape[1] for port in session.get_inputs() if isinstance(port.shape[1], int)}
        wrap = sys.modules["onnxruntime"].OrtValue.ortvalue_from_numpy
        feed = {name: wrap(np.empty((0, sizes.get(name, 1)), np.float32)) for name in inputs}
        weights = {
            name: _tensor(name, value.element_type(), value.shape(), value.numpy().tobytes())
            for name, value in zip(outputs, session.run_with_ort_values(outputs, feed), strict=True)
            if value.shape() != _PLACEHOLDER_SHAPE
        }
    except Exception as error:  # those of ONNX Runtime have no narrower base
        advice = "of those that change a model, Propfan takes add_initializer and the overrides of dimensions"
        raise Error("unsupported", f"cannot apply sess_options; {advice}: {error}") from None
    stated = {name: [value for number, value, _ in split(inputs[name]) if number == 1] for name in sizes}
    return weights, {inputs[name]: field(1, size) for name, size in sizes.items() if stated[name] != [size]}
