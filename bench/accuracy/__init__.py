"""Compares FP16, INT8 and FP8 engines of pretrained networks with FP32 on real data, and their exports with them.
Errors are relative L2. It needs the Hugging Face hub and PyPI."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import torch

from bench.accuracy.data import Data
from bench.accuracy.measures import MEASURES, half
from bench.accuracy.subject import Subject
from bench.report import table
from bench.workers import progress

MODELS = list(MEASURES)


def run(models: Sequence[str], folder: Path, device: str | None, threads: int) -> bool:
    """Prints a table, and says whether every goal is met."""
    torch.set_num_threads(threads)
    folder.mkdir(parents=True, exist_ok=True)
    data = Data(folder / "data")
    rows = []
    for name in models:
        # The CPU computes FP16 in FP32, which would hide an overflow.
        subject = Subject(name, folder, data, device or ("reference" if MEASURES[name] is half else "cpu"), threads)
        for *cells, is_met in MEASURES[name](subject):
            rows.append([name, subject.device, *map(str, cells), "" if is_met else "missed"])
            progress("  ".join(rows[-1]))
    print(table(["model", "device", "precision", "measure", "value", "goal", ""], rows))
    return not any(row[-1] for row in rows)
