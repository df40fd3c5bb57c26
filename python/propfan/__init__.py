"""Propfan compiles an ONNX model into an engine tuned for an NVIDIA GPU or the CPU, and runs it.

engine = propfan.build("bert.onnx", precision="fp16", dims={"batch": (1, 8, 64)})
outputs = engine.run({"input_ids": ids, "attention_mask": mask})
"""

try:
    from propfan import _native
except ImportError as error:
    raise ImportError(
        f"cannot load Propfan's library: {error}. A build folder needs Python 3.12; on 3.11, use `pip install .`"
    ) from error

from propfan._build import build, calibrate, load
from propfan._calibration import TensorRange, calibration_to_bytes, read_calibration, write_calibration
from propfan._capability import Capability, Piece, Problem, capability
from propfan._context import Context
from propfan._descriptions import DeviceInfo, EngineInfo, Layer, LayerTime, Port, devices
from propfan._engine import Engine
from propfan._error import Error
from propfan._log import set_logger
from propfan._operators import load_plugin, register_operator
from propfan._tensors import Tensor

__version__ = _native.version()
__all__ = [
    "Capability",
    "Context",
    "DeviceInfo",
    "Engine",
    "EngineInfo",
    "Error",
    "Layer",
    "LayerTime",
    "Piece",
    "Port",
    "Problem",
    "Tensor",
    "TensorRange",
    "build",
    "calibrate",
    "calibration_to_bytes",
    "capability",
    "devices",
    "load",
    "load_plugin",
    "read_calibration",
    "register_operator",
    "set_logger",
    "write_calibration",
]
