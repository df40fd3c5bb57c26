"""The suite's PyTorch models and a tiny version of each architecture, with usable random weights."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from bench import wide_models
from bench.inputs import SIGNATURES, Size

# timm and transformers take seconds to import, so each is imported by the models that need it.

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}  # by rank


class Encoder(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> Any:
        return self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state


class SingleInput(nn.Module):
    """Calls a transformers model on one tensor and returns its first output."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, values: torch.Tensor) -> Any:
        return self.model(values)[0]


def _vision(architecture: str, source: str | None, **options: Any) -> nn.Module:
    import timm

    return timm.create_model(source or architecture, pretrained=source is not None, **options)


def _tiny_efficientnet(source: str | None) -> nn.Module:
    from timm.models import efficientnet

    blocks = ["ds_r1_k3_s1_e1_c16_se0.25", "ir_r2_k3_s2_e6_c24_se0.25", "ir_r2_k5_s2_e6_c40_se0.25"]
    stages = efficientnet.decode_arch_def([[block] for block in blocks])
    return efficientnet.EfficientNet(stages, num_classes=10, num_features=64, act_layer=nn.SiLU)


def _bert(source: str | None, **options: Any) -> nn.Module:
    from transformers import BertConfig, BertModel

    if source:
        return Encoder(BertModel.from_pretrained(source, add_pooling_layer=False))
    return Encoder(BertModel(BertConfig(**options), add_pooling_layer=False))


def _roberta(source: str | None) -> nn.Module:
    from transformers import RobertaConfig, RobertaModel

    if source:
        return Encoder(RobertaModel.from_pretrained(source, add_pooling_layer=False))
    return Encoder(RobertaModel(RobertaConfig(max_position_embeddings=514), add_pooling_layer=False))


def _gpt2(source: str | None, **options: Any) -> nn.Module:
    from transformers import GPT2Config, GPT2LMHeadModel

    if source:
        return SingleInput(GPT2LMHeadModel.from_pretrained(source, **options))
    config = GPT2Config(bos_token_id=0, eos_token_id=0, **options)
    return SingleInput(GPT2LMHeadModel(config))


def _whisper(source: str | None, **options: Any) -> nn.Module:
    from transformers.models.whisper import modeling_whisper as whisper

    if source:
        return SingleInput(whisper.WhisperModel.from_pretrained(source).encoder)
    return SingleInput(whisper.WhisperEncoder(whisper.WhisperConfig(**options)))


_ARCHITECTURES: dict[str, Callable[[str | None], nn.Module]] = {
    "resnet50": partial(_vision, "resnet50"),
    "efficientnet": partial(_vision, "efficientnet_b0"),
    "convnext": partial(_vision, "convnext_tiny"),
    "vit": partial(_vision, "vit_base_patch16_224"),
    "bert": _bert,
    "minilm": partial(_bert, hidden_size=384, num_hidden_layers=6, intermediate_size=1536),
    "gpt2": _gpt2,
    # With no cache, its mask comes from a running sum over positions.
    "gpt2_uncached": partial(_gpt2, use_cache=False),
    "whisper": _whisper,
    "mobilenet": partial(_vision, "mobilenetv3_large_100"),
    "resnext": partial(_vision, "resnext50_32x4d"),
    "deit": partial(_vision, "deit_small_distilled_patch16_224", img_size=208),
    "roberta": _roberta,
    "tiny_resnet": partial(_vision, "resnet50", layers=(2, 1, 1, 1), channels=(8, 8, 16, 16), num_classes=10),
    "tiny_efficientnet": _tiny_efficientnet,
    "tiny_convnext": partial(_vision, "convnext_tiny", depths=(1, 1, 2, 1), dims=(16, 32, 48, 64), num_classes=10),
    "tiny_vit": partial(
        _vision,
        "vit_base_patch16_224",
        img_size=32,
        patch_size=8,
        embed_dim=128,
        depth=2,
        num_heads=2,
        num_classes=10,
    ),
    "tiny_bert": partial(
        _bert,
        vocab_size=50,
        hidden_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=128,
        max_position_embeddings=128,
    ),
    "tiny_gpt2": partial(_gpt2, vocab_size=101, n_embd=128, n_layer=2, n_head=2, n_positions=256),
    "tiny_whisper": partial(
        _whisper,
        d_model=128,
        encoder_layers=2,
        encoder_attention_heads=2,
        encoder_ffn_dim=256,
        max_source_positions=50,
    ),
}

PRETRAINED = {
    "resnet50": "resnet50.a1_in1k",
    "efficientnet": "efficientnet_b0.ra_in1k",
    "convnext": "convnext_tiny.fb_in1k",
    "vit": "vit_base_patch16_224.augreg2_in21k_ft_in1k",
    "bert": "google-bert/bert-base-uncased",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "gpt2": "openai-community/gpt2",
    "gpt2_uncached": "openai-community/gpt2",
    "whisper": "openai/whisper-tiny",
    "mobilenet": "mobilenetv3_large_100.ra_in1k",
    "resnext": "resnext50_32x4d.a1h_in1k",
    "deit": "deit_small_distilled_patch16_224.fb_in1k",
    "roberta": "FacebookAI/roberta-base",
}


def _randomise(model: nn.Module) -> None:
    """Leaves no tensor constant: exporters drop zero biases and merge equal tensors."""
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.normal_(0, 0.1)
        elif parameter.ndim == 1:
            # Scales that start near zero close a residual branch. They stay small, as in trained
            # networks; at full size the network would amplify every rounding error.
            closes_branch = parameter.abs().max() < 1e-3 or name.endswith("bn3.weight")
            parameter.uniform_(0.7, 1.3).mul_(0.25 if closes_branch else 1)
    for module in model.modules():
        # Unit gain keeps attention far from uniform, so that a wrong softmax shows.
        if isinstance(module, nn.Linear) and module.in_features <= 128:
            module.weight.normal_(0, module.in_features**-0.5)


def _set_batch_statistics(model: nn.Module, name: str) -> None:
    """Without real statistics, activations fade or explode with depth."""
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    if not norms:
        return
    for norm in norms:
        norm.momentum = 1.0
        norm.train()
    model(*map(torch.from_numpy, SIGNATURES[name].make(Size(4)).values()))
    model.eval()


def move(model: nn.Module, device: str, dtype: torch.dtype) -> None:
    """Makes it channels-last too. Rotary rates stay in FP32, as `from_pretrained` leaves them."""
    rates = {name: buffer for name, buffer in model.named_buffers() if name.endswith("inv_freq")}
    model.to(device, dtype)
    make_channels_last(model)
    for name, buffer in rates.items():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, buffer.to(device))


def make_channels_last(model: nn.Module) -> None:
    """`Module.to` takes one format, and so refuses a model that has filters for both images and volumes."""
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.ndim in _CHANNELS_LAST:
            tensor.data = tensor.data.to(memory_format=_CHANNELS_LAST[tensor.ndim])


def channels_last(x: torch.Tensor) -> torch.Tensor:
    return x.contiguous(memory_format=_CHANNELS_LAST.get(x.ndim, torch.contiguous_format))


def create(name: str, pretrained: bool = False) -> nn.Module:
    """The model in FP32 on the CPU. Random weights are the same in every process."""
    torch.manual_seed(0)
    is_wide = name in wide_models.ARCHITECTURES
    if pretrained and name not in PRETRAINED:
        raise ValueError(f"{name} has only random weights")
    model = (
        wide_models.ARCHITECTURES[name]() if is_wide else _ARCHITECTURES[name](PRETRAINED[name] if pretrained else None)
    )
    model.eval().requires_grad_(False)
    if not pretrained:
        if is_wide:
            wide_models.randomise(model, name)
        else:
            _randomise(model)
        _set_batch_statistics(model, name)
    return model
