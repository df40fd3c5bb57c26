"""Times single operators, at sizes that real models give them, beside ONNX Runtime on the CPU."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import onnx

import propfan
from bench import cpu
from bench.inputs import Arrays, relative_error
from bench.runtime.common import Row, Setup

THREADS = 2
MOST_TIME = 1.2


@dataclass(frozen=True)
class Operator:
    call: str  # in ONNX's text syntax; its first result is y
    inputs: Arrays
    constants: dict[str, Any] = field(default_factory=dict)

    def model(self) -> bytes:
        ports = [
            onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(values.dtype), values.shape)
            for name, values in self.inputs.items()
        ]
        weights = [onnx.numpy_helper.from_array(np.asarray(values), name) for name, values in self.constants.items()]
        result = onnx.helper.make_empty_tensor_value_info("y")
        graph = onnx.helper.make_graph([onnx.parser.parse_node(self.call)], "g", ports, [result], weights)
        model = onnx.helper.make_model(graph, ir_version=10, opset_imports=[onnx.helper.make_opsetid("", 20)])
        return bytes(model.SerializeToString())

    def __str__(self) -> str:
        return f"{self.call.partition('= ')[2]} of {'x'.join(map(str, self.inputs['x'].shape))}"


def _operators() -> Iterator[Operator]:
    random = np.random.default_rng(0)

    def image(*shape: int) -> Arrays:
        return {"x": random.standard_normal(shape, np.float32)}

    shape: tuple[int, ...]
    yield Operator("y = ArgMax<axis = -1>(x)", image(64, 32000))
    yield Operator("y = ArgMax<axis = 1>(x)", image(1, 21, 512, 512))
    yield Operator("y = NonZero(x)", {"x": random.random((80, 8400)) < 0.01})
    yield Operator("y = NonZero(x)", {"x": np.maximum(image(1000, 1000)["x"], 0)})
    for shape, count in (((8, 50257), 50), ((1, 240000), 2000), ((4096, 64), 8)):
        yield Operator("y, places = TopK(x, k)", image(*shape), {"k": [count]})
    for shape, factor in (((1, 256, 64, 64), 2), ((1, 21, 65, 65), 8), ((1, 3, 1080, 1920), 0.5)):
        scales = {"scales": np.array([1, 1, factor, factor], np.float32)}
        yield Operator('y = Resize<mode = "linear">(x, , scales)', image(*shape), scales)
    for shape in ((1, 64, 128, 128), (1, 3, 512, 512)):
        grid = random.uniform(-1, 1, (1, *shape[2:], 2)).astype(np.float32)
        yield Operator("y = GridSample(x, grid)", image(*shape) | {"grid": grid})
    corners = random.uniform(0, 30, (300, 2))
    boxes = np.hstack([corners, corners + random.uniform(4, 20, (300, 2))]).astype(np.float32)
    for ratio in (0, 2):
        call = f"y = RoiAlign<output_height = 7, output_width = 7, sampling_ratio = {ratio}>(x, boxes, images)"
        yield Operator(call, image(1, 256, 50, 84) | {"boxes": boxes, "images": np.zeros(300, np.int64)})
    yield Operator('y = Pad<mode = "reflect">(x, pads)', image(1, 64, 256, 256), {"pads": [0, 0, 3, 3] * 2})
    yield Operator('y = Pad<mode = "reflect">(x, pads)', image(1, 128, 24000), {"pads": [0, 0, 9] * 2})
    for shape, window, groups in (((1, 256, 56, 56), (256, 8, 3, 3), 32), ((1, 768, 200), (768, 48, 128), 16)):
        codes, weights = (random.integers(256, size=size, dtype=np.uint8) for size in (shape, window))
        yield Operator(f"y = ConvInteger<group = {groups}>(x, w)", {"x": codes}, {"w": weights})


def operators_job(setup: Setup) -> Iterator[Any]:
    yield None
    for operator in [] if setup.on_gpu else list(_operators())[: 1 if setup.tiny else None]:
        context = propfan.build(operator.model(), device="cpu", threads=THREADS, cache=False).make_context()
        ours = partial(context.run, operator.inputs)
        peer = partial(cpu.open_session(operator.model(), THREADS).run, None, operator.inputs)
        times = cpu.medians({"ours": ours, "peer": peer}, 2)
        share, error = times["ours"] / times["peer"], relative_error(ours()["y"], peer()[0])
        result = f"{share:.2f} of its time ({times['ours']:.3f} and {times['peer']:.3f} ms), error {error:.1e}"
        yield Row(str(operator), result, f"at most {MOST_TIME}", share <= MOST_TIME and error < setup.error_bound)
