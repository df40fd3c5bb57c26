"""The pretrained networks, each with its inputs for calibration and for judging."""

from __future__ import annotations

import functools
import itertools
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import nn

from bench import models, yolo
from bench.accuracy.data import SPEECH_RATE, Data, Role
from bench.inputs import Arrays

OPSET = 19  # the first with FP8
T5 = "google/flan-t5-small"


@dataclass(frozen=True)
class Network:
    create: Callable[[Data], nn.Module]
    inputs: Callable[[Data, Role], Iterable[Arrays]]
    outputs: Sequence[str] = ("output",)

    def export(self, data: Data, path: Path) -> None:
        example = next(iter(self.inputs(data, "judged")))
        model, partial = self.create(data).eval(), path.with_suffix(".partial")
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            torch.onnx.export(
                model,
                tuple(map(torch.from_numpy, example.values())),
                str(partial),
                input_names=list(example),
                output_names=list(self.outputs),
                opset_version=OPSET,
                dynamo=False,
            )
        partial.replace(path)


class ByName(nn.Module):
    """Passes its inputs to a transformers model under these names, and returns the first output."""

    def __init__(self, model_class: Any, source: str, *names: str) -> None:
        super().__init__()
        self.model, self.names = model_class.from_pretrained(source), names

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


class SentenceEmbedder(nn.Module):
    """MiniLM as sentence-transformers runs it: the mean over the real tokens, at length 1."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = models.create("minilm", pretrained=True)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> Any:
        return nn.functional.normalize((self.encoder(input_ids, attention_mask) * attention_mask[..., None]).sum(1))


def _pictures(calibration: int, judged: int, data: Data, role: Role) -> Iterable[Arrays]:
    return ({"image": crop} for crop in data.crops(role, judged if role == "judged" else calibration))


def _tokens(source: str, rows: int, most: int, data: Data, role: Role) -> Iterable[Arrays]:
    """At most so many batches of sentences, padded to 48 tokens."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    sentences = data.sentences(role)
    for start in range(0, len(sentences) - rows + 1, rows)[:most]:
        batch = tokenizer(sentences[start : start + rows], padding="max_length", truncation=True, max_length=48)
        yield {name: np.array(batch[name]) for name in ("input_ids", "attention_mask")}


def _passage(data: Data, role: Role) -> Iterable[Arrays]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(models.PRETRAINED["gpt2"])
    yield {"input_ids": np.array([tokenizer(" ".join(data.sentences(role)[:8])).input_ids[:64]])}


def _text_pairs(data: Data, role: Role) -> Iterable[Arrays]:
    """The decoder gets the start of the encoder's text, after its first token, which is 0."""
    for inputs in _tokens(T5, 4, 1, data, role):
        yield inputs | {"decoder_input_ids": np.pad(inputs["input_ids"][:, :11], [(0, 0), (1, 0)])}


def _speech(data: Data, role: Role) -> Iterable[Arrays]:
    """The decoder gets the start of the model's own transcript."""
    source = models.PRETRAINED["whisper"]
    processor = transformers.AutoProcessor.from_pretrained(source)
    features = processor(data.speech(role), sampling_rate=SPEECH_RATE, return_tensors="pt").input_features
    model = transformers.WhisperForConditionalGeneration.from_pretrained(source)
    lengths = {"min_new_tokens": 12, "max_new_tokens": 12}
    tokens = model.generate(features, language="en", return_dict_in_generate=True, **lengths).sequences
    yield {"input_features": features.numpy(), "decoder_input_ids": tokens[:, :12].numpy()}


def _scenes(data: Data, role: Role) -> Iterable[Arrays]:
    return ({"image": image[None]} for image, _ in data.scenes(role, 500 if role == "judged" else 50))


def _trained_detector(data: Data) -> nn.Module:
    """With random weights most scores would lie at the threshold."""
    steps, batch = 1200, 16
    model = yolo.Yolo()
    optimiser = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, total_steps=steps)
    for scenes in itertools.batched(data.scenes("calibration", steps * batch), batch):
        images, objects = (torch.from_numpy(np.stack(part)) for part in zip(*scenes, strict=True))
        boxes, logits, centres = model.candidates(images)
        # The cells near an object's centre answer for it.
        distances, nearest = torch.cdist(centres, (objects[..., :2] + objects[..., 2:4]) / 2).min(-1)
        targets, answers = objects.gather(1, nearest[..., None].expand(-1, -1, 5)), distances < 10
        classes = nn.functional.one_hot(targets[..., 4].long(), yolo.CLASSES) * answers[..., None]
        loss = nn.functional.binary_cross_entropy_with_logits(logits, classes.float()) * 50
        optimiser.zero_grad()
        (loss + (boxes - targets[..., :4])[answers].abs().mean() / 8).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 5)
        optimiser.step()
        schedule.step()
    return model


def _from_suite(name: str) -> Callable[[Data], nn.Module]:
    return lambda _: models.create(name, pretrained=True)


NETWORKS = {
    "bert": Network(_from_suite("bert"), functools.partial(_tokens, models.PRETRAINED["bert"], 2, 1)),
    "vit": Network(
        lambda _: models.SingleInput(
            transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
        ),
        functools.partial(_pictures, 1, 2),
    ),
    "gpt2": Network(_from_suite("gpt2"), _passage),
    "whisper": Network(
        lambda _: ByName(
            transformers.WhisperForConditionalGeneration,
            models.PRETRAINED["whisper"],
            "input_features",
            "decoder_input_ids",
        ),
        _speech,
    ),
    "t5": Network(
        lambda _: ByName(
            transformers.T5ForConditionalGeneration, T5, "input_ids", "attention_mask", "decoder_input_ids"
        ),
        _text_pairs,
    ),
    "resnet50": Network(_from_suite("resnet50"), functools.partial(_pictures, 40, 500)),
    "minilm": Network(lambda _: SentenceEmbedder(), functools.partial(_tokens, models.PRETRAINED["minilm"], 4, 16)),
    "yolo": Network(_trained_detector, _scenes, ("boxes", "scores", "classes")),
}
