"""UNets, diffusion transformers and autoencoders from diffusers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from bench.sweep.entries import Cost, Entry, Input, signal

TIMESTEP = Input("timestep", "integers", (), 1, 1000)

STABLE_DIFFUSION_VAE = {
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "up_block_types": ("UpDecoderBlock2D",) * 4,
    "block_out_channels": (128, 256, 512, 512),
    "layers_per_block": 1,
}


def _entry(name: str, maker: str, config: Mapping[str, Any], *inputs: Input, **rest: Any) -> Entry:
    return Entry(name, "diffusers", maker, inputs, config=config, **{"cost": Cost.MEDIUM, **rest})


# The dynamo exporter traces without computing, so it suits the heavy ones.
UNETS = (
    _entry(
        "sd_unet",
        "UNet2DConditionModel",
        # The two finest of its four levels: the others repeat them, with most of the weights.
        {
            "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
            "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
            "block_out_channels": (320, 640),
            "layers_per_block": 1,
            "cross_attention_dim": 768,
        },
        signal("sample", 4, 64, 64),
        TIMESTEP,
        signal("encoder_hidden_states", 77, 768),
        cost=Cost.HEAVY,
        dynamo=True,
    ),
    _entry(
        "ddpm_unet",
        "UNet2DModel",
        {
            "down_block_types": ("DownBlock2D", "AttnDownBlock2D", "DownBlock2D"),
            "up_block_types": ("UpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
            "block_out_channels": (128, 256, 256),
            "layers_per_block": 1,
            "attention_head_dim": None,
        },
        signal("sample", 3, 32, 32),
        TIMESTEP,
        tuned=True,
    ),
    _entry(
        "t2i_adapter",
        "T2IAdapter",
        {"channels": [320, 640, 1280], "num_res_blocks": 1},
        signal("x", 3, 512, 512),
    ),
)

TRANSFORMERS = (
    _entry(
        "dit",
        "DiTTransformer2DModel",
        {"num_layers": 1, "out_channels": 8},
        signal("hidden_states", 4, 32, 32),
        TIMESTEP,
        Input("class_labels", "integers", (), 0, 1000),
    ),
    _entry(
        "pixart",
        "PixArtTransformer2DModel",
        {"num_layers": 1, "sample_size": 64, "caption_channels": 4096, "use_additional_conditions": False},
        signal("hidden_states", 4, 64, 64),
        signal("encoder_hidden_states", 120, 4096),
        TIMESTEP,
    ),
    _entry(
        "sd3",
        "SD3Transformer2DModel",
        {"num_layers": 2, "sample_size": 64},
        signal("hidden_states", 16, 64, 64),
        signal("encoder_hidden_states", 154, 4096),
        signal("pooled_projections", 2048),
        TIMESTEP,
        cost=Cost.HEAVY,
        dynamo=True,
    ),
    _entry(
        "wan",
        "WanTransformer3DModel",
        {"num_layers": 1, "num_attention_heads": 12, "ffn_dim": 8960},
        signal("hidden_states", 16, 1, 60, 104),
        TIMESTEP,
        signal("encoder_hidden_states", 512, 4096),
        cost=Cost.HEAVY,
        dynamo=True,
    ),
    _entry(
        "sana",
        "SanaTransformer2DModel",
        {
            "num_layers": 1,
            "num_attention_heads": 36,
            "num_cross_attention_heads": 16,
            "cross_attention_head_dim": 72,
            "cross_attention_dim": 1152,
            "sample_size": 16,
        },
        signal("hidden_states", 32, 16, 16),
        signal("encoder_hidden_states", 300, 2304),
        TIMESTEP,
    ),
)

AUTOENCODERS = (
    _entry(
        "sd_vae_decoder",
        "AutoencoderKL",
        STABLE_DIFFUSION_VAE,
        signal("z", 4, 64, 64),
        part="decode",
        cost=Cost.HEAVY,
        dynamo=True,
    ),
    _entry(
        "sd_vae_encoder",
        "AutoencoderKL",
        STABLE_DIFFUSION_VAE,
        signal("sample", 3, 512, 512),
        part="encoder",
        cost=Cost.HEAVY,
        dynamo=True,
    ),
    _entry(
        "tiny_autoencoder",
        "AutoencoderTiny",
        {"num_encoder_blocks": (1, 1, 1, 1), "num_decoder_blocks": (1, 1, 1, 1)},
        signal("x", 4, "height", "width"),
        axes={"height": (64, 24), "width": (64, 40)},
        part="decoder",
    ),
    _entry(
        "oobleck_decoder",
        "AutoencoderOobleck",
        {"channel_multiples": [1, 2, 4], "downsampling_ratios": [2, 4, 4]},
        signal("hidden_state", 64, "frames"),
        axes={"frames": (256, 101)},
        part="decoder",
    ),
)

ENTRIES = (*UNETS, *TRANSFORMERS, *AUTOENCODERS)
