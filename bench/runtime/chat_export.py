"""The chat model as Optimum exports one: transformers' Llama, traced with its mask, positions and cache as inputs."""

from __future__ import annotations

import warnings
from pathlib import Path

import torch
import transformers
from torch import nn

from bench.runtime.chat_model import HEAD_SIZE, LONGEST, Shape
from bench.runtime.decoding import cache_of


class _Step(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        sizes = {
            "num_hidden_layers": shape.layers,
            "hidden_size": shape.width,
            "intermediate_size": shape.inner,
            "num_attention_heads": shape.heads,
            "num_key_value_heads": shape.groups,
            "head_dim": HEAD_SIZE,
            "vocab_size": shape.vocabulary,
            "max_position_embeddings": LONGEST,
        }
        self.model = transformers.LlamaForCausalLM(transformers.AutoConfig.for_model("llama", **sizes))

    def forward(
        self, tokens: torch.Tensor, mask: torch.Tensor, positions: torch.Tensor, *past: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        cache = cache_of(past)
        logits = self.model(tokens, attention_mask=mask, position_ids=positions, past_key_values=cache).logits
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))


def write(path: Path, shape: Shape, dtype: torch.dtype, device: str) -> None:
    """Makes and traces the model on `device`."""
    torch.manual_seed(0)
    caches = [f"{layer}.{part}" for layer in range(shape.layers) for part in ("key", "value")]
    with torch.device(device):
        step = _Step(shape).eval().requires_grad_(False)
        # The rotary rates are buffers, and stay in float32.
        for parameter in step.parameters():
            parameter.data = parameter.data.to(dtype)
        inputs = {
            "input_ids": torch.ones(2, 3, dtype=torch.int64),
            "attention_mask": torch.ones(2, 8, dtype=torch.int64),
            "position_ids": torch.arange(5, 8).repeat(2, 1),
        } | {f"past_key_values.{name}": torch.randn(2, shape.groups, 5, HEAD_SIZE, dtype=dtype) for name in caches}
    names = {2: "batch", 3: "new", 5: "past", 8: "total"}
    axes = {name: {axis: names[x.shape[axis]] for axis in (0, x.ndim // 2)} for name, x in inputs.items()}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            step,
            tuple(inputs.values()),
            str(path),
            input_names=list(inputs),
            output_names=["logits", *(f"present.{name}" for name in caches)],
            dynamic_axes=axes,
            dynamo=False,
        )
