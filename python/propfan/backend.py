"""Propfan as an `onnx.backend`. The module itself is the back end, as ONNX's test runner expects."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from propfan._capability import capability
from propfan._descriptions import devices
from propfan._error import Error
from propfan._session import InferenceSession

__all__ = ["Backend", "BackendRep", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class BackendRep(base.BackendRep):
    """A model that is ready to run."""

    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        self._outputs = base.namedtupledict("Outputs", [port.name for port in session.engine.outputs])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes a dict, a list in the model's order, or a lone array. The result is indexed by position or name."""
        names = [port.name for port in self._session.engine.inputs]
        outputs: tuple[Any, ...] = self._outputs(*self._session.run(None, _by_name(names, inputs)))
        return outputs


class Backend(base.Backend):
    """Devices are "CPU", "CUDA" and "CUDA:N". Other keyword arguments are those of `propfan.build`."""

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        return cls.supports_device(device) and not capability(model).problems

    @classmethod
    def supports_device(cls, device: str) -> bool:
        name = {"cuda": "cuda:0"}.get(device.lower(), device.lower())
        return any(info.device == name and not info.problem for info in devices())

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        return BackendRep(InferenceSession(model, device=device.lower(), **kwargs))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Runs one node on tensors, at `opset_version` or else the latest. Types are inferred, not `outputs_info`."""
        opset = onnx.helper.make_opsetid(node.domain, kwargs.pop("opset_version", _latest_opset(node.domain)))
        given = _by_name([name for name in node.input if name], inputs)
        arrays = {name: np.asarray(value) for name, value in given.items()}
        ports = [
            onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in arrays.items()
        ]
        results = [onnx.helper.make_empty_tensor_value_info(name) for name in node.output if name]
        model = onnx.helper.make_model(onnx.helper.make_graph([node], "node", ports, results), opset_imports=[opset])
        return cls.prepare(model, device, **kwargs).run(arrays)


def _latest_opset(domain: str) -> int:
    versions = [schema.since_version for schema in onnx.defs.get_all_schemas() if schema.domain == domain]
    return max(versions, default=1)


def _by_name(names: Sequence[str], inputs: Any) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    values = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(values) > len(names):
        raise Error("invalid_input", f"expected the {len(names)} inputs {list(names)}, got {len(values)}")
    return dict(zip(names, values, strict=False))


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
