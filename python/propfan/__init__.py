"""Propfan compiles an ONNX model into an engine tuned for an NVIDIA GPU or the CPU, and runs it.

engine = propfan.build("bert.onnx", precision="fp16", dims={"batch": (1, 8, 64)})
outputs = engine.run({"input_ids": ids, "attention_mask": mask})
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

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
from propfan._paddle import from_paddle
from propfan._session import InferenceSession
from propfan._tensors import Tensor

__version__ = _native.version()
__all__ = [
    "Capability",
    "Context",
    "DeviceInfo",
    "Engine",
    "EngineInfo",
    "Error",
    "InferenceSession",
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
    "from_paddle",
    "load",
    "load_plugin",
    "read_calibration",
    "register_operator",
    "set_logger",
    "write_calibration",
]

if not TYPE_CHECKING:  # where it would make every misspelt name valid

    def __getattr__(name: str) -> ModuleType:
        """Imports the modules that need another package only when they are used."""
        if name in ("backend", "provider", "pytorch", "ray"):
            return importlib.import_module(f"propfan.{name}")
        raise AttributeError(f"module 'propfan' has no attribute '{name}'")
