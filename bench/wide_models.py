"""The models of the wide suite: architectures of many kinds, at their published sizes, with random weights."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import nn

# Each library takes seconds to import, so it is imported by the models that need it.


class Keywords(nn.Module):
    """Takes tensors in order, passes them by name, and returns one tensor."""

    def __init__(self, model: nn.Module, *names: str, pick: Callable[[Any], torch.Tensor] = itemgetter(0)) -> None:
        super().__init__()
        self.model, self.names, self.pick = model, names, pick

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.pick(self.model(**dict(zip(self.names, inputs, strict=True))))


class Esrgan(nn.Module):
    """A super-resolution network of dense blocks."""

    def __init__(self, blocks: int = 18) -> None:
        super().__init__()
        conv = partial(nn.Conv2d, kernel_size=3, padding=1)
        self.first = conv(3, 64)
        self.up = nn.ModuleList(conv(64, 64) for _ in range(2))
        self.last = conv(64, 3)
        self.blocks: Any = nn.ModuleList(
            nn.ModuleList(conv(64 + 32 * i, 32 if i < 4 else 64) for i in range(5)) for _ in range(blocks)
        )

    def forward(self, x: torch.Tensor) -> Any:
        activate = partial(nn.functional.leaky_relu, negative_slope=0.2)
        x = self.first(x)
        for block in self.blocks:
            seen = [x]
            for conv in block[:4]:
                seen.append(activate(conv(torch.cat(seen, 1))))
            x = x + 0.2 * block[4](torch.cat(seen, 1))
        for conv in self.up:
            x = activate(conv(nn.functional.interpolate(x, scale_factor=2.0)))
        return self.last(x)


class Unet3d(nn.Module):
    """A medical segmentation network, as in nnU-Net."""

    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256)) -> None:
        super().__init__()

        def unit(channels: int, filters: int, stride: int = 1) -> list[nn.Module]:
            return [nn.Conv3d(channels, filters, 3, stride, 1), nn.InstanceNorm3d(filters, affine=True), nn.LeakyReLU()]

        down = zip((1, *widths), widths, strict=False)
        self.down = nn.ModuleList(nn.Sequential(*unit(a, b, 2 if a > 1 else 1), *unit(b, b)) for a, b in down)
        up = list(zip(widths[::-1], widths[-2::-1], strict=False))
        self.lift = nn.ModuleList(nn.ConvTranspose3d(a, b, 2, 2) for a, b in up)
        self.up = nn.ModuleList(nn.Sequential(*unit(2 * b, b), *unit(b, b)) for _, b in up)
        self.head = nn.Conv3d(widths[0], 3, 1)

    def forward(self, x: torch.Tensor) -> Any:
        skips = []
        for stage in self.down:
            x = stage(x)
            skips.append(x)
        for lift, stage, skip in zip(self.lift, self.up, skips[-2::-1], strict=True):
            x = stage(torch.cat([lift(x), skip], 1))
        return self.head(x)


def _torchvision(name: str) -> Any:
    import torchvision

    return torchvision.models.get_model(name)


def _deeplab() -> nn.Module:
    from torchvision.models.segmentation import deeplabv3_resnet50

    return Keywords(deeplabv3_resnet50(weights_backbone=None), "x", pick=itemgetter("out"))


def _sd_unet() -> nn.Module:
    from diffusers import UNet2DConditionModel

    model = UNet2DConditionModel(sample_size=64, cross_attention_dim=768)
    return Keywords(model, "sample", "timestep", "encoder_hidden_states")


def _sd_vae() -> Any:
    from diffusers.models.autoencoders.vae import Decoder

    return Decoder(4, 3, ("UpDecoderBlock2D",) * 4, (128, 256, 512, 512))


def _transformer(architecture: str, **options: Any) -> Any:
    import transformers

    kind = getattr(transformers, architecture)
    return kind(kind.config_class(**options))


def _text(architecture: str, **options: Any) -> nn.Module:
    return Keywords(_transformer(architecture, **options), "input_ids", "attention_mask")


def _pixels(architecture: str, pick: Callable[[Any], torch.Tensor] = itemgetter(0), **options: Any) -> nn.Module:
    return Keywords(_transformer(architecture, **options), "pixel_values", pick=pick)


# fmt: off
ARCHITECTURES: dict[str, Callable[[], nn.Module]] = {
    "deberta": partial(
        _text, "DebertaV2Model", vocab_size=32000, hidden_size=768, num_hidden_layers=12, num_attention_heads=12,
        intermediate_size=3072, relative_attention=True, position_buckets=256, pos_att_type=["p2c", "c2p"],
        position_biased_input=False, share_att_key=True, norm_rel_ebd="layer_norm",
    ),
    "deeplab": _deeplab,
    "densenet121": partial(_torchvision, "densenet121"),
    "depth_anything": partial(_pixels, "DepthAnythingForDepthEstimation", lambda out: out.predicted_depth),
    "dinov2": partial(_pixels, "Dinov2Model", image_size=518),
    "esrgan": Esrgan,
    # The 270M model, with heads of 256.
    "gemma3": partial(
        _text, "Gemma3TextModel", vocab_size=32000, hidden_size=640, intermediate_size=2048, num_hidden_layers=18,
        num_attention_heads=4, num_key_value_heads=1, sliding_window=512, use_cache=False,
    ),
    "hifigan": partial(_transformer, "SpeechT5HifiGan", normalize_before=False),
    "modernbert": partial(_text, "ModernBertModel"),
    # The 0.6B embedding model.
    "qwen3": partial(
        _text, "Qwen3Model", vocab_size=32000, hidden_size=1024, intermediate_size=3072, num_hidden_layers=28,
        num_attention_heads=16, num_key_value_heads=8, head_dim=128, use_cache=False,
    ),
    # Sorted, since the order of near-equal queries is not stable.
    "rtdetr": partial(
        _pixels, "RTDetrForObjectDetection", lambda out: out.logits.sort(1)[0], disable_custom_kernels=True
    ),
    "sam": partial(_pixels, "SamVisionModel", initializer_range=0.02),
    "sd_unet": _sd_unet,
    "sd_vae": _sd_vae,
    "segformer": partial(
        _pixels, "SegformerForSemanticSegmentation", hidden_sizes=[64, 128, 320, 512], depths=[3, 4, 6, 3],
        decoder_hidden_size=768, num_labels=150,
    ),
    "swin_t": partial(_torchvision, "swin_t"),
    "t5_encoder": partial(
        _text, "T5EncoderModel", d_model=768, d_ff=2048, num_layers=12, num_heads=12, feed_forward_proj="gated-gelu"
    ),
    "unet3d": Unet3d,
    "wav2vec2": lambda: Keywords(_transformer("Wav2Vec2ForCTC"), "input_values"),
}
# fmt: on


def randomise(model: nn.Module, name: str) -> None:
    """Leaves no tensor constant: exporters drop zero biases and merge equal tensors."""
    for label, parameter in model.named_parameters():
        if label.endswith("bias") or "rel_pos" in label:
            parameter.normal_(0, 0.05)
        elif parameter.ndim == 1 and name == "gemma3":  # its norms add 1 to their gains
            parameter.uniform_(-0.3, 0.3)
        elif parameter.ndim == 1:
            closes_branch = label.endswith(("bn3.weight", "layer.2.normalization.weight"))
            parameter.uniform_(0.7, 1.3).mul_(0.25 if closes_branch else 1)
