"""Writes a model's ONNX files, with dynamic axes, and FP32 PyTorch's outputs into a workspace."""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from bench import models
from bench.inputs import SIGNATURES, WIDE_SIGNATURES, Arrays, Size, relative_error, size_for
from bench.wide_models import Keywords
from bench.workspace import HALF_ERROR, Workspace

# The last opset without Gelu, so that the two exporters spell more things differently.
TORCHSCRIPT_OPSET = 17


@contextmanager
def _renamed_when_whole(path: Path) -> Iterator[Path]:
    """An interrupted run must not leave a file that the next takes for finished."""
    partial = path.with_name(f"partial.{path.name}")
    yield partial
    partial.replace(path)


def export(model: torch.nn.Module, name: str, exporter: str, path: Path) -> None:
    signature = SIGNATURES[name]
    axes = {input_name: dict(enumerate(names)) for input_name, names in signature.axes().items()}
    # Tracing treats sizes 0 and 1 as constants.
    example = tuple(map(torch.from_numpy, signature.make(size_for(name, 2, 12)).values()))
    if exporter == "dynamo":
        shapes = tuple(axes.values())
        # The shapes follow the parameters of `forward`, and this wrapper has one for all its inputs.
        nested = (shapes,) if isinstance(model, Keywords) else shapes
        options: dict[str, object] = {"dynamo": True, "dynamic_shapes": nested, "external_data": False}
    else:
        output_axes = {signature.output: next(iter(axes.values()))}
        options = {
            "dynamo": False,
            "dynamic_axes": axes | output_axes,
            "opset_version": TORCHSCRIPT_OPSET,
        }
    with warnings.catch_warnings(action="ignore"), _renamed_when_whole(path) as partial:
        torch.onnx.export(
            model,
            example,
            str(partial),
            input_names=list(axes),
            output_names=[signature.output],
            verbose=False,
            **options,
        )


def _run(model: torch.nn.Module, inputs: Arrays) -> np.ndarray:
    parameter = next(model.parameters())
    tensors = [torch.from_numpy(values).to(parameter.device) for values in inputs.values()]
    output = model(*(x.to(parameter.dtype) if x.is_floating_point() else x for x in tensors))
    return np.asarray(output.float().cpu().numpy())


def _write_oracle(model: torch.nn.Module, name: str, size: Size, workspace: Workspace) -> None:
    inputs = SIGNATURES[name].make(size)
    output = _run(model, inputs)
    arrays = {SIGNATURES[name].output: output}
    if name in WIDE_SIGNATURES and next(model.parameters()).is_cuda:
        half = copy.deepcopy(model)
        models.move(half, "cuda", torch.float16)
        error = relative_error(_run(half, inputs), output)
        # A peer that overflows must not make every result right.
        arrays[HALF_ERROR] = np.array(error if math.isfinite(error) else 0)
    np.savez(workspace.inputs(name, size), allow_pickle=False, **inputs)
    with _renamed_when_whole(workspace.outputs(name, size)) as partial:
        np.savez(partial, allow_pickle=False, **arrays)


def fill(workspace: Workspace, name: str, exporters: Sequence[str], sizes: Sequence[Size]) -> None:
    """Makes the given exports and oracle outputs. The oracle runs on a GPU where there is one."""
    workspace.folder.mkdir(parents=True, exist_ok=True)
    model = models.create(name, workspace.pretrained)
    if sizes:
        torch.backends.cudnn.allow_tf32 = False
        torch.backends.cuda.matmul.allow_tf32 = False
        oracle = copy.deepcopy(model).cuda() if torch.cuda.is_available() else model
        for size in sizes:
            _write_oracle(oracle, name, size, workspace)
        del oracle
        torch.cuda.empty_cache()
    for exporter in exporters:
        export(model, name, exporter, workspace.onnx(name, exporter))


def fill_job(workspace: Workspace, name: str, exporters: Sequence[str], sizes: Sequence[Size]) -> Iterator[None]:
    torch.set_num_threads(2)
    fill(workspace, name, exporters, sizes)
    yield
