"""Random weights with which a model's outputs depend on its inputs and on every layer, made quickly."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import nn

LARGE = 4096  # elements; `randomise` replaces every matrix or filter of this size

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
PRODUCTS = (nn.Linear, *CONVOLUTIONS, *TRANSPOSED)

# Drawing takes ten times as long as copying. The length is prime, so that rows which wrap around do not repeat.
_NOISE = torch.randn(4_194_301, generator=torch.Generator().manual_seed(0))


def _is_large(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and tensor.ndim > 1 and tensor.numel() >= LARGE


@contextmanager
def large_weights_unset() -> Iterator[None]:
    """Skips the steps of the libraries' initialisers, so that layers which are then cut cost nothing."""

    def skipping(method: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        return lambda tensor, *rest, **named: tensor if _is_large(tensor) else method(tensor, *rest, **named)

    with ExitStack() as stack:
        for name in ("uniform_", "normal_", "erfinv_", "mul_", "add_", "clamp_"):
            stack.enter_context(mock.patch.object(torch.Tensor, name, skipping(getattr(torch.Tensor, name))))
        yield


def _fill(tensor: torch.Tensor, deviation: float) -> None:
    flat = torch.empty(tensor.numel())
    done, offset = 0, int(torch.randint(len(_NOISE), ()))
    while done < len(flat):
        piece = _NOISE[offset : offset + len(flat) - done]
        torch.mul(piece, deviation, out=flat[done : done + len(piece)])
        done, offset = done + len(piece), 0
    tensor.data = flat.view(tensor.shape)


def _fan_in(module: nn.Module, weight: torch.Tensor) -> float:
    if isinstance(module, TRANSPOSED):
        return float(weight[:, 0].numel() / module.groups / math.prod(module.stride))
    is_input_major = type(module).__name__ == "Conv1D"  # GPT-2's linear layer
    return float(weight.shape[0] if is_input_major else weight[0].numel())


def _randomise_parameter(module: nn.Module, name: str, parameter: torch.Tensor) -> None:
    if isinstance(module, nn.Embedding):
        _fill(parameter, 0.1)
    elif parameter.ndim > 1 and "weight" in name and not isinstance(module, nn.LayerNorm):
        # Unit gain keeps attention far from uniform, so that a wrong softmax shows.
        _fill(parameter, _fan_in(module, parameter) ** -0.5)
    elif "bias" in name and parameter.ndim == 1:
        _fill(parameter, 0.05)
    elif parameter.ndim > 1 and name == "weight":
        parameter.uniform_(0.7, 1.3)
    elif _is_large(parameter):
        _fill(parameter, 0.1)  # positions, queries and other tables
    elif parameter.abs().max() < 0.11:
        # A gain that starts near zero closes a residual branch. It stays small, as in a trained network.
        parameter.uniform_(0.15, 0.35) if parameter.ndim <= 1 else _fill(parameter, 0.2)
    else:
        parameter.mul_(torch.empty_like(parameter).uniform_(0.8, 1.2))


def randomise(model: nn.Module) -> None:
    """Leaves no parameter constant: exporters drop zero biases and merge equal tensors."""
    for module in model.modules():
        # A weight norm is folded, as it is before a model is deployed.
        if nn.utils.parametrize.is_parametrized(module, "weight"):
            nn.utils.parametrize.remove_parametrizations(module, "weight")
            module.weight = nn.Parameter(module.weight.detach(), requires_grad=False)
    seen = set()
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.is_floating_point() and parameter.numel() and id(parameter) not in seen:
                seen.add(id(parameter))
                _randomise_parameter(module, name, parameter)


def is_batch_norm(module: nn.Module) -> bool:
    """Frozen and fused ones have classes of their own."""
    return getattr(module, "running_mean", None) is not None


def _set_statistics(norm: nn.Module, arguments: tuple[torch.Tensor, ...]) -> None:
    # With exact statistics each ReLU cuts half of its values, and a random network amplifies rounding errors a
    # hundredfold. Here it cuts about a fifth. Some of the mean stays, or nothing would be left of a pooled feature.
    channels = arguments[0].transpose(0, 1).flatten(1)
    mean = 0.75 * (channels.mean(1) - channels.std(1, correction=0))
    variance = (channels - mean[:, None]).square().mean(1)
    norm.running_mean.copy_(mean)
    norm.running_var.copy_((variance + variance.mean()) / 2)


def _rescale(layer: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any], output: Any) -> Any:
    size = float(output.square().mean().sqrt()) if isinstance(output, torch.Tensor) else 1
    if 0.4 < size < 2.5 or not 0 < size < math.inf:
        return output
    layer.weight.div_(size)
    return layer.forward(*arguments, **named)


def settle(model: nn.Module, inputs: Sequence[torch.Tensor]) -> None:
    """Runs the model once to set its batch norms and scale its products, or activations fade or explode with depth."""
    with ExitStack() as hooks:
        for module in model.modules():
            if is_batch_norm(module):
                hooks.enter_context(module.register_forward_pre_hook(_set_statistics))
            elif isinstance(module, PRODUCTS):
                hooks.enter_context(module.register_forward_hook(_rescale, with_kwargs=True))
        model(*inputs)
