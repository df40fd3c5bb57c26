"""Models of images or layouts together with text, from transformers."""

from __future__ import annotations

from typing import Any

from bench.sweep.entries import Cost, Entry, Input, mask, signal, tokens

TEXT = (tokens("input_ids", "sequence"), mask("attention_mask", "sequence"))
TOWERS = ("text_model_output.last_hidden_state", "vision_model_output.last_hidden_state", "image_embeds", "text_embeds")


def _entry(name: str, maker: str, *inputs: Input, lengths: tuple[int, int] = (32, 13), **rest: Any) -> Entry:
    return Entry(name, "transformers", maker, inputs, {"sequence": lengths}, layers=1, **rest)


def _pixels(side: int) -> Input:
    return signal("pixel_values", 3, side, side)


ENTRIES = (
    _entry("clip", "CLIPModel", *TEXT, _pixels(224), lengths=(77, 20), outputs=TOWERS, dynamo=True),
    _entry("siglip", "SiglipModel", TEXT[0], _pixels(224), lengths=(64, 20), outputs=TOWERS),
    _entry("blip", "BlipForConditionalGeneration", *TEXT, _pixels(384)),
    _entry("git", "GitForCausalLM", TEXT[0], _pixels(224)),
    _entry(
        "owlvit",
        "OwlViTForObjectDetection",
        *TEXT,
        _pixels(768),
        lengths=(16, 9),
        outputs=("logits", "pred_boxes", "class_embeds"),
        cost=Cost.MEDIUM,
    ),
    _entry("lilt", "LiltModel", *TEXT, lengths=(128, 77)),
    _entry(
        "lxmert",
        "LxmertModel",
        *TEXT,
        signal("visual_feats", 36, 2048),
        Input("visual_pos", "uniform", (36, 4)),
        config={"l_layers": 1, "x_layers": 1, "r_layers": 1},
    ),
    _entry(
        "layoutlmv3",
        "LayoutLMv3Model",
        *TEXT,
        _pixels(224),
        lengths=(128, 77),
    ),
    Entry(
        "perceiver",
        "transformers",
        "PerceiverForMaskedLM",
        (tokens("inputs", "sequence", high=262), mask("attention_mask", "sequence")),
        {"sequence": (512, 300)},
        {"num_self_attends_per_block": 1},
        cost=Cost.MEDIUM,
    ),
    Entry("mgp_str", "transformers", "MgpstrModel", (signal("pixel_values", 3, 32, 128),), layers=1),
)
