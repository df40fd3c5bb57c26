"""Imported by the fork server: does once what every worker would otherwise do, and leaves CUDA untouched."""

import gc
import pkgutil
import tempfile
from pathlib import Path

import torch

from bench.sweep.entries import signal
from bench.sweep.exporting import export, gpu_hidden
from bench.workers import describe, progress

# transformers and diffusers import a model when it is first named. These bring in what most models share.
NAMES = (
    "timm",
    "torchvision",
    "transformers:AutoModel",
    "transformers:BertModel",
    "transformers:LlamaModel",
    "transformers:ViTModel",
    "diffusers:UNet2DConditionModel",
    "diffusers:AutoencoderKL",
    "diffusers:DiTTransformer2DModel",
    "bench.sweep.job",
)


def _warm_exporters() -> None:
    """The first export fills tables of operators and decompositions, which takes seconds."""
    port = signal("x", 8)
    with tempfile.TemporaryDirectory() as folder:
        for exporter in ("torchscript", "dynamo"):
            model = _Example(torch.nn.Linear(8, 8), torch.nn.GELU()).eval()
            export(model, [port], {"batch": 2}, ["y"], exporter, Path(folder) / "model.onnx")


class _Example(torch.nn.Sequential):  # type: ignore[misc]
    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        return super().forward(*tensors)


def _preload() -> None:
    with gpu_hidden():
        # What fails here fails again in the workers that need it, and the others go on.
        for name in NAMES:
            try:
                pkgutil.resolve_name(name)
            except Exception as error:
                progress(f"cannot import {name}: {describe(error)}")
        try:
            _warm_exporters()
        except Exception as error:
            progress(f"cannot export: {describe(error)}")
    # A worker's collector would copy every page that holds one of these objects.
    gc.freeze()


_preload()
