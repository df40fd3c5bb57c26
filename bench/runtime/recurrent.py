"""Times one recurrent layer of PyTorch, exported with dynamic sizes, beside the fastest peer on the device.

On a GPU that is PyTorch's cuDNN layer, the better of eager and a CUDA graph; on the CPU it is ONNX Runtime. Each time
includes the product of the inputs, which are as wide as the states.
"""

from __future__ import annotations

import copy
import io
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

import propfan
from bench import cpu
from bench.gpu_jobs import as_graph, time_runs
from bench.inputs import relative_error
from bench.runtime.common import Row, Setup

STEPS = 100
RUNS = 20
THREADS = 2
LAYERS = (  # kind, width, directions, batch
    ("LSTM", 48, 2, 1),
    ("LSTM", 128, 1, 1),
    ("LSTM", 256, 2, 1),
    ("LSTM", 256, 2, 32),
    ("LSTM", 512, 1, 1),
    ("LSTM", 512, 2, 32),
    ("LSTM", 1024, 1, 4),
    ("LSTM", 1024, 1, 256),
    ("LSTM", 2048, 1, 4),
    ("GRU", 64, 1, 1),
    ("GRU", 256, 2, 16),
    ("RNN", 128, 1, 4),
)

Run = Callable[[], Any]


def _export(layer: nn.Module, x: torch.Tensor) -> bytes:
    file: Any = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        axes = {"x": {0: "steps", 1: "batch"}}
        torch.onnx.export(layer, (x[:2],), file, input_names=["x"], output_names=["y"], dynamic_axes=axes, dynamo=False)
    return bytes(file.getvalue())


def _on_gpu(run: Run) -> float:
    for _ in range(3):
        run()
    return time_runs(run, RUNS)[0]


def _time_on_gpu(engine: propfan.Engine, layer: nn.Module, x: torch.Tensor, setup: Setup) -> tuple[float, float, Any]:
    dtype = getattr(torch, str(engine.inputs[0].dtype))
    inputs, outputs = {"x": x.to(setup.device, dtype)}, setup.buffers(engine, {"x": x.numpy()})
    theirs = copy.deepcopy(layer).to(setup.device, dtype)
    context = engine.make_context()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        ours = _on_gpu(lambda: context.enqueue(inputs, outputs, stream.cuda_stream))
        peer = min(_on_gpu(run) for run in (lambda: theirs(inputs["x"]), as_graph(lambda: theirs(inputs["x"]))))
    return ours, peer, outputs["y"].float().cpu().numpy()


def _time_on_cpu(engine: propfan.Engine, model: bytes, x: torch.Tensor) -> tuple[float, float, Any]:
    session = cpu.open_session(model, THREADS)
    context, inputs = engine.make_context(), {"x": x.numpy()}
    times = cpu.medians({"ours": lambda: context.run(inputs), "peer": lambda: session.run(None, inputs)}, 3)
    return times["ours"], times["peer"], context.run(inputs)["y"]


def recurrent_job(setup: Setup, precision: str) -> Iterator[Any]:
    torch.manual_seed(0)
    torch.set_num_threads(THREADS)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False
    cases = []
    for kind, width, directions, batch in LAYERS[:1] if setup.tiny else LAYERS:
        if not setup.on_gpu and (precision != "fp32" or batch > 32):
            continue
        layer = getattr(nn, kind)(width, width, bidirectional=directions == 2).eval()
        x = torch.randn(STEPS, batch, width)
        model = _export(layer, x)
        ports: Any = dict.fromkeys(("x", "y"), "float16") if precision == "fp16" else {}
        shapes = {"x": tuple(x.shape)}
        engine = propfan.build(
            model, device=setup.device, precision=precision, shapes=shapes, io=ports, threads=THREADS, cache=False
        )
        expected = copy.deepcopy(layer).to(setup.device)(x.to(setup.device))[0].cpu().numpy()
        subject = f"{'bidirectional ' * (directions == 2)}{kind} {width}, batch {batch}, {precision}"
        cases.append((subject, engine, layer, model, x, expected))
    yield None
    for subject, engine, layer, model, x, expected in cases:
        ours, peer, y = _time_on_gpu(engine, layer, x, setup) if setup.on_gpu else _time_on_cpu(engine, model, x)
        error = relative_error(y, expected)
        result = f"{peer / ours:.2f} times ({ours:.3f} and {peer:.3f} ms), error {error:.1e}"
        yield Row(subject, result, "at least 1", ours <= peer and error < (1e-2 if precision == "fp16" else 1e-4))
