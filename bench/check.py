"""Checks whole models against FP32 PyTorch: one engine for every shape, from two threads, and after save and load."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import propfan
from bench.inputs import SIGNATURES, Size, dynamic_axes, relative_error, size_for
from bench.report import table
from bench.suite import ERROR_BOUNDS
from bench.workers import core_count, progress, run_job
from bench.workspace import Workspace

RANGES = {"batch": (1, 2, 4), "sequence": (8, 64, 96)}
# As (batch, sequence): the tuned shape, another within the ranges, and one beyond each range.
SIZES = ((2, 64), (3, 17), (1, 128), (5, 7))
STAGES = ("built", "two threads", "loaded")


def sizes_of(model: str) -> list[Size]:
    return [size_for(model, *size) for size in SIZES]


@dataclass(frozen=True)
class Subject:
    workspace: Workspace
    device: str
    model: str
    exporter: str
    precision: str

    @property
    def engine_path(self) -> Path:
        return self.workspace.engine(self.model, f"check.{self.exporter}.{self.precision}")

    def run(self, engine: propfan.Engine, sizes: Sequence[Size]) -> dict[Size, np.ndarray]:
        signature = SIGNATURES[self.model]
        return {size: engine.run(signature.make(size))[signature.output] for size in sizes}

    def worst(self, outputs: dict[Size, np.ndarray]) -> tuple[float, str]:
        """The largest error, and the size that has it."""
        expected = self.workspace.load_expected
        return max((relative_error(output, expected(self.model, size)), str(size)) for size, output in outputs.items())


def build_job(subject: Subject) -> Iterator[Any]:
    yield None
    engine = propfan.build(
        subject.workspace.onnx(subject.model, subject.exporter),
        device=subject.device,
        precision=subject.precision,
        dims={axis: RANGES[axis] for axis in dynamic_axes(subject.model)},
        cache=False,
    )
    # Saved first, so that the other process meets shapes that the file knows nothing of.
    engine.save(subject.engine_path)
    sizes = sizes_of(subject.model)
    alone = subject.run(engine, sizes)
    yield subject.worst(alone)
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(subject.run, [engine] * 2, [sizes, sizes[::-1]]))
    if not all(np.array_equal(outputs[size], alone[size], equal_nan=True) for outputs in together for size in sizes):
        raise AssertionError("runs from two threads differ from runs alone")
    yield max(map(subject.worst, together))


def load_job(subject: Subject) -> Iterator[Any]:
    yield None
    engine = propfan.load(subject.engine_path, device=subject.device, cache=False)
    yield subject.worst(subject.run(engine, sizes_of(subject.model)[::-1]))


def _check(subject: Subject, timeout: float) -> list[str]:
    """A row of the table, whose last cell is "ok" or what went wrong."""
    errors, problem = run_job("bench.check:build_job", subject, timeout=timeout)
    if not problem:
        loaded, problem = run_job("bench.check:load_job", subject, timeout=timeout)
        errors += loaded
    subject.engine_path.unlink(missing_ok=True)
    if not problem and max(errors)[0] >= ERROR_BOUNDS[subject.precision]:
        problem = f"wrong result at size {max(errors)[1]}"
    cells = [f"{error:.1e}" for error, _ in errors] + [""] * (len(STAGES) - len(errors))
    row = [subject.model, subject.exporter, subject.precision, *cells, problem or "ok"]
    progress(" ".join(row))
    return row


def run(subjects: Sequence[Subject], timeout: float) -> bool:
    """Prints the largest relative L2 error of each stage, and says whether all are within their bounds."""
    # Shapes beyond the ranges are meant, so the notices about them say nothing.
    os.environ.setdefault("PROPFAN_LOG", "warning")
    exporters = sorted({subject.exporter for subject in subjects})
    subjects[0].workspace.complete({subject.model: sizes_of(subject.model) for subject in subjects}, exporters, timeout)
    # On the CPU one engine already fills the cores.
    with ThreadPoolExecutor(core_count() if subjects[0].device.startswith("cuda") else 1) as pool:
        rows = list(pool.map(_check, subjects, itertools.repeat(timeout)))
    print(table(["model", "exporter", "precision", *STAGES, "verdict"], rows))
    return all(row[-1] == "ok" for row in rows)
