"""Writes a model's ONNX file with either exporter."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch

from bench.export import TORCHSCRIPT_OPSET
from bench.sweep.entries import Input, Sizes


@contextmanager
def gpu_hidden() -> Iterator[None]:
    """Libraries ask whether there is a GPU. That starts CUDA, which is slow and costs forked children the GPU."""
    if torch.cuda.is_initialized():
        yield
        return
    with (
        mock.patch.object(torch._C, "_cuda_getDeviceCount", lambda: 0, create=True),
        mock.patch.object(torch._C, "_ensureCUDADeviceGuardSet", lambda: None, create=True),
        mock.patch.object(torch.cuda, "_device_count_nvml", lambda: 0, create=True),
    ):
        yield


def export(
    model: torch.nn.Module, inputs: Sequence[Input], sizes: Sizes, outputs: Sequence[str], exporter: str, path: Path
) -> None:
    """`model` takes its inputs as `*tensors`. No size may be 1, which tracing treats as a constant."""
    axes = {port.name: port.axes() for port in inputs}
    if exporter == "dynamo":
        options = {"dynamo": True, "dynamic_shapes": (tuple(axes.values()),), "external_data": False}
    else:
        options = {"dynamo": False, "dynamic_axes": axes, "opset_version": TORCHSCRIPT_OPSET}
    example = tuple(torch.from_numpy(port.make(sizes)) for port in inputs)
    with warnings.catch_warnings(action="ignore"), gpu_hidden():
        torch.onnx.export(
            model, example, str(path), input_names=list(axes), output_names=list(outputs), verbose=False, **options
        )
