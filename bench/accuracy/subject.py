"""One network's files in the work folder, and the ways to run it."""

from __future__ import annotations

import math
import pickle
import subprocess
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization

import propfan
from bench.accuracy.data import Data
from bench.accuracy.networks import NETWORKS
from bench.inputs import Arrays

# By run, then by output.
Results = list[list[np.ndarray]]


@dataclass(frozen=True)
class Subject:
    name: str
    folder: Path
    data: Data
    device: str
    threads: int

    def _file(self, ending: str) -> Path:
        return self.folder / f"{self.name}.{ending}"

    @cached_property
    def model(self) -> Path:
        if not self._file("onnx").exists():
            NETWORKS[self.name].export(self.data, self._file("onnx"))
        return self._file("onnx")

    @cached_property
    def samples(self) -> list[Arrays]:
        return list(NETWORKS[self.name].inputs(self.data, "calibration"))

    @cached_property
    def judged(self) -> list[Arrays]:
        return list(NETWORKS[self.name].inputs(self.data, "judged"))

    @cached_property
    def ranges(self) -> Path:
        ranges = propfan.calibrate(self.model, self.samples, device="cpu", threads=self.threads)
        propfan.write_calibration(self._file("json"), ranges)
        return self._file("json")

    def run(self, precision: str, calibrated: bool = True) -> Results:
        engine = propfan.build(
            self.model,
            device=self.device,
            precision=precision,
            calibration=self.ranges if calibrated else None,
            threads=self.threads,
            cache=False,
        )
        return [list(engine.run(inputs).values()) for inputs in self.judged]

    def export(self, precision: str) -> Path:
        """Raises if the file does not pass ONNX's checker."""
        path = self._file(f"{precision}.onnx")
        options = ("--precision", precision, "--calibration-cache", str(self.ranges), "-o", str(path))
        subprocess.run(["propfan", "export", str(self.model), *options], check=True, stdout=subprocess.DEVNULL)
        onnx.checker.check_model(path, full_check=True)
        return path

    def in_onnx_runtime(self, path: Path, inputs: Iterable[Arrays]) -> Results:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self.threads
        options.log_severity_level = 3
        # Without VNNI, its 8-bit sums would saturate.
        options.add_session_config_entry("session.x64quantprecision", "1")
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        return [session.run(None, one) for one in inputs]

    @cached_property
    def expected(self) -> Results:
        """FP32 in ONNX Runtime."""
        return self._kept("fp32", lambda: self.model)

    def by_onnx_runtimes_quantiser(self) -> Results:
        """With a scale for each channel of the weights, and its defaults: min-max ranges and zero points."""
        path, samples = self._file("peer.onnx"), iter(self.samples)

        class Reader(quantization.CalibrationDataReader):
            def get_next(self) -> Arrays | None:
                return next(samples, None)

        def quantise() -> Path:
            quantization.quantize_static(self.model, path, Reader(), per_channel=True)
            return path

        return self._kept("peer", quantise)

    def _kept(self, label: str, make_model: Callable[[], Path]) -> Results:
        path, partial = self._file(f"{label}.pickle"), self._file("partial")
        if not path.exists():
            partial.write_bytes(pickle.dumps(self.in_onnx_runtime(make_model(), self.judged)))
            partial.replace(path)
        return list(pickle.loads(path.read_bytes()))

    def share_in_8_bits(self, exported: Path) -> float:
        """Of the multiply-adds of all products, attention's too: those whose operands are both dequantised."""
        model = onnx.load(exported)
        decoded = {node.output[0] for node in model.graph.node if node.op_type == "DequantizeLinear"}
        for node in model.graph.node:
            if node.op_type in ("MaxPool", "Reshape", "Flatten", "Transpose") and node.input[0] in decoded:
                decoded.add(node.output[0])
        products = [node for node in model.graph.node if node.op_type in ("Conv", "MatMul", "Gemm")]
        # Shape inference does not see through the sizes that exporters compute, so a run gives them.
        names = sorted({name for node in products for name in (*node.input[:2], node.output[0])})
        del model.graph.output[:]
        model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        values = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, self.judged[0])
        shapes = {name: value.shape for name, value in zip(names, values, strict=True)}
        counts = {False: 0, True: 0}
        for node in products:
            depth = math.prod(shapes[node.input[1]][1:]) if node.op_type == "Conv" else shapes[node.input[0]][-1]
            counts[set(node.input[:2]) <= decoded] += math.prod(shapes[node.output[0]]) * depth
        return counts[True] / sum(counts.values())
