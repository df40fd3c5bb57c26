"""Times a chat model's steps for one sequence, each of which brings its logits to the host.

On a GPU the model has the shape of Llama-3.2-1B, and the peer is the same layers in PyTorch on a fixed cache, compiled
and replayed as one CUDA graph. On the CPU it has that of SmolLM2-135M, and the peer is ONNX Runtime on the same file.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import propfan
from bench import cpu
from bench.inputs import Arrays, relative_error
from bench.runtime import chat_model
from bench.runtime.chat_model import HEAD_SIZE, LONGEST, Shape
from bench.runtime.common import MIB, Row, Setup, resident_bytes, seconds_of

STEPS = 40
STEPS_IN_A_TURN = 10

Run = Callable[[Arrays], object]


def _shape(setup: Setup) -> Shape:
    return chat_model.TINY if setup.tiny else chat_model.LLAMA_1B if setup.on_gpu else chat_model.SMOLLM_135M


def _lengths(setup: Setup) -> tuple[int, int]:
    return (128, 2048) if setup.on_gpu and not setup.tiny else (32, 1024)


def _inputs(form: str, new: int, total: int) -> Arrays:
    positions = np.arange(total - new, total)[None]
    inputs = {"input_ids": positions % 500, "attention_mask": np.ones((1, total), np.int64)}
    return inputs | ({"position_ids": positions} if form == "exported" else {})


def _path(setup: Setup, form: str) -> Path:
    """In a folder of its own, with its weights."""
    return setup.folder / f"chat_{form}" / "model.onnx"


def _write(setup: Setup, form: str) -> None:
    path = _path(setup, form)
    path.parent.mkdir()
    if form != "exported":
        chat_model.write(path, _shape(setup), np.float16 if setup.on_gpu else np.float32, form)
        return
    import torch

    from bench.runtime import chat_export

    chat_export.write(path, _shape(setup), torch.half if setup.on_gpu else torch.float, setup.device)
    torch.cuda.empty_cache()


def _build(setup: Setup, form: str) -> propfan.Context:
    dims: Any = {"batch": 1, "new": (1, 1, 2048), "past": (0, 512, LONGEST - 1), "total": (1, 513, LONGEST)}
    engine = propfan.build(_path(setup, form), device=setup.device, dims=dims, cache=False)
    return engine.make_context()


def _onnxruntime(setup: Setup, form: str) -> Run:
    """A session that carries its caches, which are empty at first."""
    import onnxruntime

    session = onnxruntime.InferenceSession(_path(setup, form))
    empty = np.zeros((1, _shape(setup).groups, 0, HEAD_SIZE), np.float32)
    caches = {port.name: empty for port in session.get_inputs() if port.name.startswith("past")}
    return lambda inputs: caches.update(zip(list(caches), session.run(None, inputs | caches)[1:], strict=True))


def _step_milliseconds(runs: Sequence[Run], form: str, length: int) -> list[float]:
    """Gives each a prompt. Several then take turns, so that a change in the machine's speed meets them all."""
    turn = STEPS if len(runs) == 1 else STEPS_IN_A_TURN
    seconds: list[list[float]] = [[] for _ in runs]
    for run in runs:
        run(_inputs(form, length, length))
    for first in range(length + 1, length + 1 + STEPS, turn):
        for run, times in zip(runs, seconds, strict=True):
            if len(runs) > 1:
                time.sleep(cpu.PAUSE_SECONDS)
            times.extend(seconds_of(run, _inputs(form, 1, total)) for total in range(first, first + turn))
    return [1000 * statistics.median(times) for times in seconds]


def engine_job(setup: Setup, form: str) -> Iterator[Any]:
    """`form` is one of `chat_model.WEIGHTS`, or "exported"."""
    if setup.on_gpu and form == "rounded":
        yield None
        return
    _write(setup, form)
    yield None
    before, start = setup.memory_in_use(), time.perf_counter()
    context = _build(setup, form)
    built = time.perf_counter()
    context.carry_cache()
    yield Row(f"chat, {form}: build, and carry_cache", f"{built - start:.1f} s and {time.perf_counter() - built:.1f} s")
    for length in _lengths(setup):
        context.reset()
        peers = [] if setup.on_gpu else [_onnxruntime(setup, form)]
        ours, *theirs = _step_milliseconds([context.run, *peers], form, length)
        result = f"{ours:.3f} ms a token"
        if setup.on_gpu:
            file_bytes = sum(path.stat().st_size for path in _path(setup, form).parent.iterdir())
            result += f", in {(setup.memory_in_use() - before) / MIB:.0f} MiB for files of {file_bytes / MIB:.0f}"
        stepped = context.run(_inputs(form, 1, length + STEPS + 1))["logits"]
        context.reset()
        # The prompt's logits stay on the device.
        prompt = statistics.median(context.time(_inputs(form, length, length), runs=3, warmups=1))
        context.run(_inputs(form, length, length))
        error = relative_error(stepped, context.run(_inputs(form, STEPS + 1, length + STEPS + 1))["logits"][:, -1:])
        result += f", {error:.1e} from the ordinary program; prompt {prompt:.1f} ms"
        if theirs:
            result += f"; ONNX Runtime takes {theirs[0]:.3f} ms a token"
        yield Row(f"chat, {form}: after {length} tokens", result)


def memory_job(setup: Setup, form: str, contender: str) -> Iterator[Any]:
    """On the CPU, in a process of its own, with the file that `engine_job` has written."""
    yield None
    if setup.on_gpu:
        return
    if contender == "Propfan":
        context = _build(setup, form)
        context.carry_cache()
        run: Run = context.run
    else:
        run = _onnxruntime(setup, form)
    _step_milliseconds([run], form, _lengths(setup)[0])
    yield Row(f"chat, {form}: resident with {contender}", f"{resident_bytes() / MIB:.0f} MiB")


def _pytorch_step(shape: Shape, device: str) -> Callable[..., Any]:
    import torch
    from torch.nn import functional

    def weights(width: int, depth: int) -> torch.Tensor:
        return torch.randn(width, depth, device=device, dtype=torch.half) * depth**-0.5

    width, half = shape.width, HEAD_SIZE // 2
    sizes = [(shape.packed_width, width), (width, width), (2 * shape.inner, width), (width, shape.inner)]
    layers = [[weights(*size) for size in sizes] for _ in range(shape.layers)]
    table, head = weights(shape.vocabulary, width), weights(shape.vocabulary, width)
    gain, turns = weights(1, width)[0] + 1, weights(LONGEST, HEAD_SIZE)

    def normed(x: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
        return functional.linear(functional.rms_norm(x, [width], gain), matrix)

    def step(token: torch.Tensor, position: torch.Tensor, caches: list[list[torch.Tensor]]) -> torch.Tensor:
        x, (cos, sin) = table[token], turns[position].chunk(2, -1)

        def rotate(v: torch.Tensor) -> torch.Tensor:
            return torch.cat([v[..., :half] * cos - v[..., half:] * sin, v[..., :half] * sin + v[..., half:] * cos], -1)

        for (qkv, out, up, down), (keys, values) in zip(layers, caches, strict=True):
            q, k, v = torch.split(
                normed(x, qkv).view(1, -1, 1, HEAD_SIZE), [shape.heads, shape.groups, shape.groups], 1
            )
            keys[:, :, position], values[:, :, position] = rotate(k), v
            mixed = functional.scaled_dot_product_attention(rotate(q), keys, values, enable_gqa=True)
            x = x + functional.linear(mixed.view(1, -1), out)
            gate, inner = normed(x, up).chunk(2, -1)
            x = x + functional.linear(functional.silu(gate) * inner, down)
        return normed(x, head)

    compiled: Callable[..., Any] = torch.compile(step, dynamic=False, options={"coordinate_descent_tuning": True})
    return compiled


def pytorch_job(setup: Setup) -> Iterator[Any]:
    if not setup.on_gpu:
        yield None
        return
    import torch

    torch.set_grad_enabled(False)
    torch.cuda.set_stream(torch.cuda.Stream(setup.device))
    shape, graphs = _shape(setup), []
    step = _pytorch_step(shape, setup.device)
    for length in _lengths(setup):
        caches = torch.randn(shape.layers, 2, 1, shape.groups, length, HEAD_SIZE, device=setup.device, dtype=torch.half)
        token, position = (torch.tensor([number], device=setup.device) for number in (7, length - 1))
        arguments = (token, position, [[cache.clone() for cache in layer] for layer in caches])
        for _ in range(3):
            step(*arguments)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            graphs.append((length, graph, step(*arguments), arguments))
    yield None

    def replay(graph: torch.cuda.CUDAGraph, logits: torch.Tensor) -> None:
        graph.replay()
        logits.cpu()

    for length, graph, logits, _ in graphs:
        milliseconds = 1000 * statistics.median(seconds_of(replay, graph, logits) for _ in range(STEPS))
        yield Row(f"chat, compiled PyTorch: after {length} tokens", f"{milliseconds:.3f} ms a token")
