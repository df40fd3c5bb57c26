"""The folder that keeps exported models and the oracle's outputs between runs."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bench.inputs import SIGNATURES, Arrays, Size

EXPORTERS = ("dynamo", "torchscript")


@dataclass(frozen=True)
class Workspace:
    folder: Path
    pretrained: bool = False

    def _path(self, model: str, ending: str) -> Path:
        weights = ".pretrained" if self.pretrained else ""
        return self.folder / f"{model}{weights}.{ending}"

    def onnx(self, model: str, exporter: str) -> Path:
        return self._path(model, f"{exporter}.onnx")

    def inputs(self, model: str, size: Size) -> Path:
        return self._path(model, f"{size}.inputs.npz")

    def outputs(self, model: str, size: Size) -> Path:
        return self._path(model, f"{size}.outputs.npz")

    def load_inputs(self, model: str, size: Size) -> Arrays:
        with np.load(self.inputs(model, size)) as arrays:
            return dict(arrays)

    def load_expected(self, model: str, size: Size) -> np.ndarray:
        with np.load(self.outputs(model, size)) as arrays:
            return np.asarray(arrays[SIGNATURES[model].output])
