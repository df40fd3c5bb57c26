"""Times Propfan's products on a GPU, and compares them with what a bare loop of mma.sync and a copy reach there."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper

import propfan
from bench import gpu, peak, report
from bench.gpu_jobs import RUNS, WARMUPS, time_runs

PRECISIONS = {"fp16": 2, "int8": 1}
"""With the bytes of an element."""


@dataclasses.dataclass
class Chain:
    """Products with random weights, from `x` to `y`. Images are channels-last, and the first axis is dynamic."""

    name: str
    shape: tuple[int, ...]
    nodes: list[onnx.NodeProto] = dataclasses.field(default_factory=list)
    constants: list[onnx.TensorProto] = dataclasses.field(default_factory=list)
    costs: list[tuple[int, int]] = dataclasses.field(default_factory=list)
    """Of each product: its operations, and the elements that it must read and write."""

    def add(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        name = f"t{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [name], **attributes))
        return name

    def weights(self, shape: tuple[int, ...], depth: int) -> str:
        name = f"w{len(self.constants)}"
        values = np.random.default_rng(len(self.constants)).standard_normal(shape, np.float32) / math.sqrt(depth)
        self.constants.append(numpy_helper.from_array(values, name))
        return name

    def model(self) -> bytes:
        x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["n", *self.shape[1:]])
        y = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [None] * len(self.shape))
        nodes = [*self.nodes, helper.make_node("Identity", self.nodes[-1].output, ["y"])]
        graph = helper.make_graph(nodes, self.name, [x], [y], self.constants)
        return bytes(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)]).SerializeToString())


def matmuls(rows: int, narrow: int, wide: int) -> Chain:
    chain, x = Chain(f"MatMul, {rows} rows, {narrow} to {wide} and back", (rows, narrow)), "x"
    for depth, columns in ((narrow, wide), (wide, narrow)):
        x = chain.add("MatMul", x, chain.weights((depth, columns), depth))
        chain.costs.append((2 * rows * depth * columns, rows * (depth + columns) + depth * columns))
    return chain


def resnet50(batch: int) -> Chain:
    """The 52 convolutions of its four stages."""
    chain = Chain(f"ResNet-50's stages, batch {batch}", (batch, 56, 56, 64))

    def conv(x: str, side: int, channels: int, filters: int, kernel: int = 1, stride: int = 1, added: str = "") -> str:
        depth, rows = channels * kernel**2, batch * (side // stride) ** 2
        read = rows if kernel == 1 else batch * side**2
        chain.costs.append(
            (2 * rows * depth * filters, read * channels + (rows * (2 if added else 1) + depth) * filters)
        )
        operands = x, chain.weights((filters, channels, kernel, kernel), depth), chain.weights((filters,), 100)
        y = chain.add("Conv", *operands, pads=[kernel // 2] * 4, strides=[stride] * 2)
        return chain.add("Add", y, added) if added else y

    x, side, channels = chain.add("Transpose", "x", perm=[0, 3, 1, 2]), 56, 64
    for inner, count in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(count):
            stride = 2 if block == 0 and inner > 64 else 1
            shortcut = conv(x, side, channels, 4 * inner, stride=stride) if block == 0 else x
            x = chain.add("Relu", conv(x, side, channels, inner))
            x = chain.add("Relu", conv(x, side, inner, inner, 3, stride))
            side, channels = side // stride, 4 * inner
            x = chain.add("Relu", conv(x, side, inner, channels, added=shortcut))
    chain.add("Transpose", x, perm=[0, 2, 3, 1])
    return chain


def build(chain: Chain, precision: str, device: str, **options: Any) -> propfan.Engine:
    sample = np.random.default_rng(0).standard_normal((2, *chain.shape[1:])).astype(np.float16)
    portable = propfan.build(
        chain.model(),
        device="none",
        precision=precision,
        dims={"n": (chain.shape[0],) * 3},
        io={"x": "float16", "y": "float16"},
        samples=[{"x": sample}] if precision == "int8" else [],
    )
    return propfan.load(portable.to_bytes(), device=device, **options)


def measure(chain: Chain, engine: propfan.Engine) -> float:
    """The seconds of a run, with whatever converts its input."""
    x = torch.randn(chain.shape, dtype=torch.float16, device="cuda")
    shapes: Any = engine.output_shapes({"x": chain.shape})
    y = torch.empty(shapes["y"], dtype=torch.float16, device="cuda")
    context, stream = engine.make_context(), torch.cuda.current_stream().cuda_stream
    milliseconds = [time_runs(lambda: context.enqueue({"x": x}, {"y": y}, stream), n)[0] for n in (WARMUPS, RUNS)]
    context.wait()
    return milliseconds[-1] / 1e3


def _rows(device: str, bandwidth: float) -> Iterator[list[str]]:
    for precision, size in PRECISIONS.items():
        rate = peak.mma_rate(precision, gpu.architecture(device))
        yield ["a bare loop of mma.sync", precision, "", f"{rate / 1e12:.0f}", "", ""]
        for chain in (matmuls(8192, 4096, 4096), matmuls(16384, 768, 3072), resnet50(64)):
            engine = build(chain, precision, device)
            seconds = measure(chain, engine)
            limit = sum(max(operations / rate, size * elements / bandwidth) for operations, elements in chain.costs)
            speed = sum(operations for operations, _ in chain.costs) / seconds
            families = sorted({layer.tactic.split()[0] for layer in engine.layers if layer.kind != "Fused"})
            figures = f"{1e3 * seconds:.3f}", f"{speed / 1e12:.0f}", f"{limit / seconds:.0%}"
            yield [chain.name, precision, *figures, ", ".join(families)]


def run(device: str) -> str:
    """A product's limit is the longer of two times: its operations at the loop's rate, and its bytes at the copy's."""
    torch.cuda.set_device(torch.device(device).index or 0)
    torch.cuda.set_stream(torch.cuda.Stream())
    bandwidth = peak.copy_rate()
    header = ["case", "precision", "ms", "10¹² operations/s", "of its limit", "tactics"]
    table = report.table(header, list(_rows(device, bandwidth)))
    return f"{gpu.hardware(device)}; a copy moves {bandwidth / 1e12:.2f} TB/s.\n\n{table}"
