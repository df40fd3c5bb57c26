"""The model that `propfan deploy triton` hands to the Python back end of Triton Inference Server.

It can be imported only inside that server.
"""

import ctypes
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as server

import propfan
from propfan._types import Array

__all__ = ["TritonPythonModel"]

_CONSUMED = b"used_dltensor"  # capsules point to it


class TritonPythonModel:
    """One instance of a model: Triton makes each in a process of its own, and gives it one batch at a time."""

    def initialize(self, args: Mapping[str, str]) -> None:
        config = json.loads(args["model_config"])
        folder = Path(args["model_repository"], args["model_version"])
        for plugin in sorted(folder.glob("plugin_*.so")):
            propfan.load_plugin(plugin)
        devices = {"CPU": "cpu", "GPU": f"cuda:{args['model_instance_device_id']}"}
        device = devices.get(args["model_instance_kind"])
        engine = propfan.load(folder / "model.engine", device=device, threads=_threads(config))
        self._by_dlpack = _misreads_numpy()
        if self._by_dlpack and (
            texts := [port.name for port in (*engine.inputs, *engine.outputs) if port.dtype == object]
        ):
            advice = "pip install 'numpy<2' into the server's Python, or use a server that was built for NumPy 2"
            problem = f"this server garbles strings with NumPy {np.__version__}, and {texts[0]!r} holds strings"
            raise propfan.Error("unsupported", f"{problem}: {advice}")
        self._context = engine.make_context()
        self._scalars = {port.name for port in engine.inputs if port.shape == ()}
        self._batched = config["max_batch_size"] > 0
        server.Logger.log_info(f"Propfan runs {args['model_instance_name']} on {engine.device}")

    def execute(self, requests: Sequence[Any]) -> list[Any]:
        inputs = [{tensor.name(): self._array(tensor) for tensor in request.inputs()} for request in requests]
        joined = self._run_joined(inputs) if self._batched and len(inputs) > 1 else None
        return [self._run_alone(arrays) for arrays in inputs] if joined is None else list(map(self._response, joined))

    def finalize(self) -> None:
        del self._context

    def _array(self, tensor: Any) -> Array:
        array: Array = np.from_dlpack(tensor) if self._by_dlpack else tensor.as_numpy()
        return array.reshape(()) if tensor.name() in self._scalars else array

    def _response(self, outputs: Mapping[str, Array | None]) -> Any:
        wrap = _through_dlpack if self._by_dlpack else server.Tensor
        tensors = [wrap(name, _encoded(array)) for name, array in outputs.items() if array is not None]
        return server.InferenceResponse(output_tensors=tensors)

    def _run_alone(self, inputs: Mapping[str, Array]) -> Any:
        try:
            return self._response(self._context.run(inputs))
        except propfan.Error as error:
            code = server.TritonError.INVALID_ARG if error.code == "invalid_input" else server.TritonError.INTERNAL
            return server.InferenceResponse(error=server.TritonError(str(error), code))

    def _run_joined(self, inputs: Sequence[Mapping[str, Array]]) -> list[dict[str, Array]] | None:
        """Each request's outputs from one run. None if they must run alone, so that a bad one fails no other."""
        row_shapes = [{name: array.shape[1:] for name, array in arrays.items()} for arrays in inputs]
        if any(shapes != row_shapes[0] for shapes in row_shapes):
            return None
        try:
            outputs = self._context.run({name: np.concatenate([each[name] for each in inputs]) for name in inputs[0]})
        except propfan.Error:
            return None
        ends = np.cumsum([len(next(iter(arrays.values()))) for arrays in inputs]).tolist()
        if any(array is None or len(array) != ends[-1] for array in outputs.values()):
            return None
        spans = map(slice, [0, *ends], ends)
        return [{name: array[span] for name, array in outputs.items()} for span in spans]


def _threads(config: Mapping[str, Any]) -> int:
    """The parameter "threads", else an equal share of the processors for each instance on the CPU."""
    if given := config.get("parameters", {}).get("threads"):
        return int(given["string_value"])
    instances = sum(group["count"] for group in config["instance_group"] if group["kind"] == "KIND_CPU")
    return max(1, len(os.sched_getaffinity(0)) // instances) if instances > 1 else 0


def _misreads_numpy() -> bool:
    """A server that was built for NumPy 1 takes NumPy 2's elements to have no size, and says nothing.

    It then repeats an input's first element, and sends empty outputs. DLPack avoids that code, but has no strings.
    """
    probe = np.arange(4, dtype=np.int32)
    return not np.__version__.startswith("1.") and not np.array_equal(_through_dlpack("probe", probe).as_numpy(), probe)


def _through_dlpack(name: str, array: Array) -> Any:
    if array.size == 0:
        return server.Tensor(name, array)  # Triton refuses an empty one's strides
    capsule = array.__dlpack__()
    tensor = server.Tensor.from_dlpack(name, capsule)
    # Triton marks it as consumed under a name of its own, on which the destructor of some NumPy versions crashes.
    ctypes.pythonapi.PyCapsule_SetName(ctypes.py_object(capsule), _CONSUMED)
    return tensor


def _encoded(array: Array) -> Array:
    """Triton has no scalars, and its strings are bytes."""
    array = np.atleast_1d(array)
    if array.dtype != object:
        return array
    return np.array([text.encode(errors="surrogateescape") for text in array.flat], object).reshape(array.shape)
