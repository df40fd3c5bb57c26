"""What tests need to know of the GPU's generations."""

import functools

import pytest

import propfan
from bench.gpu import architecture
from support.paths import BUILD

OWN_PRODUCT = "hopper|mma"
"""For PROPFAN_CUDA_TACTIC: our product on tensor cores, whichever the GPU has."""


def has_tactic(layer, wanted):
    return layer.tactic.startswith(tuple(wanted.split("|")))


def multiplies(generation, precision):
    """Whether its tensor cores take that precision."""
    return int(generation.removeprefix("sm_")) >= {"bf16": 80, "tf32": 80, "fp8": 89}.get(precision, 75)


def generation_of(device):
    """That of the GPU at hand, or the one that it stands in for. The emulator's is Hopper."""
    return "sm_90" if device == "emulator" else f"sm_{architecture(device)}"


def stand_in_for(generation, monkeypatch):
    """Skips the test if the GPU at hand cannot."""
    monkeypatch.setenv("PROPFAN_CUDA_AS", generation)
    if problem := _gpu_problem():
        pytest.skip(problem)


def dry_run_for(generation, monkeypatch):
    """Skips the test where kernels cannot be compiled."""
    monkeypatch.setenv("PROPFAN_CUDA_DRY_RUN", generation)
    if problem := _compiler_problem():
        pytest.skip(problem)


def _gpu_problem():
    return next(info.problem for info in propfan.devices() if info.device == "cuda:0")


@functools.cache
def _compiler_problem():
    return _gpu_problem() if (BUILD / "lib/libpropfan_cuda.so").exists() else "built without the CUDA back end"
