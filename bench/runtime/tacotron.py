"""Times the step of examples/tacotron2.py on a GPU, beside PyTorch's in a CUDA graph. Both are in FP16."""

from __future__ import annotations

import runpy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import propfan
from bench.gpu_jobs import RUNS, WARMUPS, as_graph, current_stream, enter_device, time_runs
from bench.inputs import relative_error
from bench.runtime.common import Row, Setup

LETTERS = 100


def step_job(setup: Setup) -> Iterator[Any]:
    if not setup.on_gpu:
        yield None
        return
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/tacotron2.py"))
    torch.manual_seed(0)
    model = example["Tacotron2"](n_symbol=len(example["SYMBOLS"])).eval().requires_grad_(False)
    example["export"](model, setup.folder)
    encoded = example["Encoder"](model)(torch.arange(LETTERS)[None] % 30, torch.tensor([LETTERS]))
    state = {name: torch.rand_like(zeros) for name, zeros in example["first_state"](1, LETTERS).items()}
    inputs = state | dict(zip(("memory", "keys", "padding"), encoded, strict=True))
    step = example["DecoderStep"](model)
    expected = step(*inputs.values())[0].numpy()
    yield None

    enter_device(setup.device)
    arrays = {name: x.numpy() for name, x in inputs.items()}
    shapes = {name: x.shape for name, x in arrays.items()}
    engine = propfan.build(
        setup.folder / "step.onnx", device=setup.device, precision="fp16", shapes=shapes, cache=False
    )
    context, placed, outputs = engine.make_context(), setup.place(arrays), setup.buffers(engine, arrays)
    halves = [x.half() if x.is_floating_point() else x for x in placed.values()]
    step.to(setup.device, torch.half)
    runs = (lambda: context.enqueue(placed, outputs, current_stream()), as_graph(lambda: step(*halves)))
    ours, peer = ([time_runs(run, count)[0] for count in (WARMUPS, RUNS)][-1] for run in runs)
    error = relative_error(outputs["next_frame"].cpu().numpy(), expected)
    result = f"{peer / ours:.2f} times ({ours:.3f} and {peer:.3f} ms), error {error:.1e}"
    yield Row("Tacotron 2's step, against PyTorch in a graph", result, "at least 1", ours <= peer and error < 1e-2)
