"""The folder that keeps exported models and the oracle's outputs between runs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bench.inputs import SIGNATURES, Size
from bench.workers import core_count, progress, run_job

EXPORTERS = ("dynamo", "torchscript")
HALF_ERROR = "half_error"


@dataclass(frozen=True)
class Workspace:
    folder: Path
    pretrained: bool = False

    def _path(self, model: str, ending: str) -> Path:
        weights = ".pretrained" if self.pretrained else ""
        return self.folder / f"{model}{weights}.{ending}"

    def onnx(self, model: str, exporter: str) -> Path:
        return self._path(model, f"{exporter}.onnx")

    def engine(self, model: str, variant: str) -> Path:
        return self._path(model, f"{variant}.engine")

    def inputs(self, model: str, size: Size) -> Path:
        return self._path(model, f"{size}.inputs.npz")

    def outputs(self, model: str, size: Size) -> Path:
        return self._path(model, f"{size}.outputs.npz")

    def load_expected(self, model: str, size: Size) -> np.ndarray:
        with np.load(self.outputs(model, size)) as arrays:
            return np.asarray(arrays[SIGNATURES[model].output])

    def load_half_error(self, model: str, size: Size) -> float:
        """The error of eager PyTorch in FP16; 0 where it was not measured."""
        with np.load(self.outputs(model, size)) as arrays:
            return float(arrays.get(HALF_ERROR, 0))

    def complete(self, sizes: Mapping[str, Sequence[Size]], exporters: Sequence[str], timeout: float) -> None:
        """Makes what is missing for each model, side by side. A failure shows later, as a missing file."""

        def complete_model(model: str) -> None:
            new_exporters = [exporter for exporter in exporters if not self.onnx(model, exporter).exists()]
            new_sizes = [size for size in sizes[model] if not self.outputs(model, size).exists()]
            if new_exporters or new_sizes:
                _, problem = run_job("bench.export:fill_job", self, model, new_exporters, new_sizes, timeout=timeout)
                progress(f"export of {model}: {problem or 'done'}")

        with ThreadPoolExecutor(max(1, core_count() * 3 // 4)) as pool:
            list(pool.map(complete_model, sizes))
