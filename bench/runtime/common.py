"""What the runtime measurements share: their settings, their rows, and tensors on the device."""

from __future__ import annotations

import os
import pkgutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import propfan
from bench.inputs import SIGNATURES, Arrays, Size
from bench.workspace import EXPORTERS, Workspace

MIB = 1 << 20
TINY = {"resnet50": "tiny_resnet", "bert": "tiny_bert", "minilm": "tiny_bert"}


@dataclass(frozen=True)
class Row:
    subject: str
    result: str
    goal: str = ""
    met: bool | None = None


@dataclass(frozen=True)
class Setup:
    workspace: Workspace
    device: str
    tiny: bool
    folder: Path
    """For this run alone."""

    @property
    def on_gpu(self) -> bool:
        return self.device.startswith("cuda")

    @property
    def precision(self) -> str:
        return "fp16" if self.on_gpu else "fp32"

    @property
    def error_bound(self) -> float:
        return 1e-2 if self.on_gpu else 1e-4

    def model(self, name: str) -> str:
        return TINY[name] if self.tiny else name

    def onnx(self, name: str) -> Path:
        """Either exporter's file, else where that of the quicker one will be."""
        paths = [self.workspace.onnx(self.model(name), exporter) for exporter in EXPORTERS]
        return next((path for path in paths if path.exists()), paths[-1])

    def inputs(self, name: str, *size: int) -> Arrays:
        return SIGNATURES[self.model(name)].make(Size(*size))

    def build(self, name: str, **options: Any) -> propfan.Engine:
        """With no cache, unless the options say otherwise."""
        defaults: dict[str, Any] = {"device": self.device, "precision": self.precision, "cache": False}
        return propfan.build(self.onnx(name), **defaults | options)

    def place(self, arrays: Arrays) -> dict[str, Any]:
        if not self.on_gpu:
            return dict(arrays)
        import torch

        return {name: torch.from_numpy(values).to(self.device) for name, values in arrays.items()}

    def buffers(self, engine: propfan.Engine, inputs: Arrays) -> dict[str, Any]:
        """For the outputs, on the device."""
        shapes: Any = engine.output_shapes({name: values.shape for name, values in inputs.items()})
        return self.place({port.name: np.empty(shapes[port.name], port.dtype) for port in engine.outputs})

    def memory_in_use(self) -> int:
        """In bytes. On a GPU it is that of all processes, so the others must be idle."""
        if not self.on_gpu:
            return resident_bytes()
        import torch

        free, total = torch.cuda.mem_get_info(self.device)
        return int(total - free)


def start_job(job: str, setup: Setup, *arguments: str) -> Any:
    if setup.on_gpu:
        # Some jobs need PyTorch, which brings its own CUDA libraries, and tuning is for one version of those.
        import torch  # noqa: F401
    return pkgutil.resolve_name(f"bench.runtime.{job}")(setup, *arguments)


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def seconds_of(work: Callable[..., object], *arguments: Any) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start
