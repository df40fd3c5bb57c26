"""Times decoding through `carry` beside eager `transformers`, both with the same random weights.

Both get the same tokens, so that their logits can be compared, and both bring each step's likeliest token to the host.
Whisper's encoder and the keys and values of its cross-attention are computed beforehand for both.
"""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import nn
from transformers.cache_utils import DynamicCache, EncoderDecoderCache

import propfan
from bench.inputs import relative_error
from bench.runtime.common import Row, Setup

TOKENS = 200
PROMPT = 4
HEAD_SIZE = 64


def cache_of(tensors: tuple[torch.Tensor, ...]) -> DynamicCache:
    cache = DynamicCache()
    for layer in range(len(tensors) // 2):
        cache.update(tensors[2 * layer], tensors[2 * layer + 1], layer)
    return cache


class Decoder(nn.Module):
    """As exported: (tokens, past and then cross keys and values…) -> (last logits, present keys and values…)."""

    def __init__(self, name: str, tiny: bool) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.cross: tuple[torch.Tensor, ...] = ()
        if name == "gpt2":
            small = {"n_embd": 128, "n_layer": 2, "n_head": 2} if tiny else {}
            self.model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**small))
            self.layers, self.heads = self.model.config.n_layer, self.model.config.n_head
        else:
            small = {"d_model": 128, "decoder_layers": 2, "decoder_attention_heads": 2} if tiny else {}
            config = transformers.WhisperConfig(encoder_layers=0, encoder_attention_heads=2, **small)
            self.model = transformers.WhisperForConditionalGeneration(config)
            self.layers, self.heads = config.decoder_layers, config.decoder_attention_heads
            self.cross = tuple(torch.randn(1, self.heads, 1500, HEAD_SIZE) for _ in range(2 * self.layers))
        self.eval().requires_grad_(False)

    def new_cache(self, past: tuple[torch.Tensor, ...], cross: tuple[torch.Tensor, ...]) -> Any:
        return EncoderDecoderCache(cache_of(past), cache_of(cross)) if cross else cache_of(past)

    def step(self, tokens: torch.Tensor, cache: Any) -> Any:
        if not self.cross:
            return self.model(tokens, past_key_values=cache, logits_to_keep=1).logits[:, -1]
        # With a filled cache, only the presence of the encoder's states matters.
        audio = torch.empty(1, 1, self.heads * HEAD_SIZE, dtype=self.model.dtype, device=tokens.device)
        states = self.model.model.decoder(tokens, encoder_hidden_states=audio, past_key_values=cache)[0]
        return self.model.proj_out(states[:, -1])

    def forward(self, tokens: torch.Tensor, *rest: torch.Tensor) -> tuple[torch.Tensor, ...]:
        cache = self.new_cache(rest[: 2 * self.layers], rest[2 * self.layers :])
        logits = self.step(tokens, cache)
        layers = getattr(cache, "self_attention_cache", cache).layers
        return logits, *(tensor for layer in layers for tensor in (layer.keys, layer.values))

    def names(self, kind: str) -> list[str]:
        return [f"{kind}_{number}" for number in range(len(self.cross) if kind == "cross" else 2 * self.layers)]

    def export(self, path: Path) -> None:
        past = [torch.randn(1, self.heads, 5, HEAD_SIZE) for _ in self.names("past")]
        partial = path.with_name(f"partial.{path.name}")
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                self,
                (torch.ones(1, 3, dtype=torch.int64), *past, *self.cross),
                str(partial),
                input_names=["tokens", *self.names("past"), *self.names("cross")],
                output_names=["logits", *self.names("present")],
                dynamic_axes={"tokens": {1: "new"}} | {name: {2: "past"} for name in self.names("past")},
                dynamo=False,
            )
        partial.replace(path)


def _context(decoder: Decoder, path: Path, setup: Setup) -> propfan.Context:
    dtype = np.float16 if setup.on_gpu else np.float32
    states = [name for kind in ("past", "present", "cross") for name in decoder.names(kind)]
    context = propfan.build(
        path,
        device=setup.device,
        precision=setup.precision,
        dims={"new": (1, 1, PROMPT), "past": (0, TOKENS // 2, TOKENS + PROMPT)},
        io=dict.fromkeys(states, dtype),
        cache=False,
    ).make_context()
    for past, present in zip(decoder.names("past"), decoder.names("present"), strict=True):
        context.bind(past, np.empty((1, decoder.heads, 0, HEAD_SIZE), dtype))
        context.carry(present, past)
    for name, tensor in zip(decoder.names("cross"), decoder.cross, strict=True):
        context.bind(name, tensor.numpy().astype(dtype))
    return context


def _decode(step: Callable[[np.ndarray], Any]) -> tuple[float, Any]:
    """The milliseconds for each token, and the last logits."""
    tokens = np.random.default_rng(0).integers(0, 1000, (1, PROMPT + TOKENS - 1))
    start = time.perf_counter()
    for new in np.split(tokens, range(PROMPT, tokens.size), axis=1):
        logits = step(new)
        int(logits.argmax())
    return (time.perf_counter() - start) * 1000 / TOKENS, logits


def decoding_job(setup: Setup, name: str) -> Iterator[Any]:
    torch.set_num_threads(2)
    decoder = Decoder(name, setup.tiny)
    path = setup.workspace.folder / f"{'tiny_' * setup.tiny}{name}.decoder.onnx"
    if not path.exists():
        decoder.export(path)
    context = _context(decoder, path, setup)
    dtype = torch.float16 if setup.on_gpu else torch.float32
    decoder.to(setup.device, dtype)
    cross = tuple(tensor.to(setup.device, dtype) for tensor in decoder.cross)
    if setup.on_gpu:
        # PyTorch can choose cuDNN's attention, which makes a plan for each new length and is then far slower.
        torch.backends.cuda.enable_cudnn_sdp(False)

    def theirs() -> tuple[float, Any]:
        cache = decoder.new_cache((), cross)
        with torch.inference_mode():
            return _decode(lambda new: decoder.step(torch.from_numpy(new).to(setup.device), cache))

    def ours() -> tuple[float, Any]:
        context.reset()
        return _decode(lambda new: context.run({"tokens": new})["logits"])

    warm = theirs()[0]
    yield None
    eager, expected = theirs()
    eager = min(eager, warm)
    for number in (1, 2, 3):
        milliseconds, logits = ours()
        error = relative_error(logits, expected.float().cpu().numpy())
        result = f"{eager / milliseconds:.1f} times ({milliseconds:.2f} and {eager:.2f} ms a token), error {error:.1e}"
        met = eager >= 3 * milliseconds and error < setup.error_bound
        yield Row(f"{name}: {TOKENS} tokens, pass {number}, against warm transformers", result, "at least 3", met)
