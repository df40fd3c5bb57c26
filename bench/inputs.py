"""What each model takes and returns, and seeded inputs for it. Needs NumPy alone."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Size:
    """The values of a model's dynamic axes. Only text models have a sequence axis."""

    batch: int
    sequence: int | None = None

    def __str__(self) -> str:
        return f"{self.batch}x{self.sequence}" if self.sequence else str(self.batch)


@dataclass(frozen=True)
class Dense:
    """One float input, of which only the batch axis is dynamic."""

    name: str
    sample_shape: tuple[int, ...]
    output: str = "logits"

    def axes(self) -> dict[str, list[str]]:
        return {self.name: ["batch"]}

    def make(self, size: Size) -> Arrays:
        random = np.random.default_rng(size.batch)
        values = random.standard_normal((size.batch, *self.sample_shape), dtype=np.float32)
        # Exact in FP16, so that contenders of every precision see the same numbers.
        return {self.name: values.astype(np.float16).astype(np.float32)}


@dataclass(frozen=True)
class Text:
    """Token ids and, for encoders, a mask that pads up to a quarter of each row."""

    vocabulary: int
    masked: bool = True
    output: str = "last_hidden_state"

    def axes(self) -> dict[str, list[str]]:
        names = ["input_ids", "attention_mask"] if self.masked else ["input_ids"]
        return {name: ["batch", "sequence"] for name in names}

    def make(self, size: Size) -> Arrays:
        assert size.sequence is not None
        random = np.random.default_rng([size.batch, size.sequence])
        ids = random.integers(1, self.vocabulary, (size.batch, size.sequence))
        if not self.masked:
            return {"input_ids": ids}
        lengths = size.sequence - random.integers(0, size.sequence // 4 + 1, (size.batch, 1))
        lengths[-1] = size.sequence - size.sequence // 4
        mask = (np.arange(size.sequence) < lengths).astype(np.int64)
        return {"input_ids": ids * mask, "attention_mask": mask}


SIGNATURES: dict[str, Dense | Text] = {
    "resnet50": Dense("image", (3, 224, 224)),
    "efficientnet": Dense("image", (3, 224, 224)),
    "convnext": Dense("image", (3, 224, 224)),
    "vit": Dense("image", (3, 224, 224)),
    "bert": Text(30522),
    "minilm": Text(30522),
    "gpt2": Text(50257, masked=False, output="logits"),
    "whisper": Dense("features", (80, 3000), output="last_hidden_state"),
    "mobilenet": Dense("image", (3, 191, 255)),
    "resnext": Dense("image", (3, 201, 201)),
    "deit": Dense("image", (3, 208, 208)),
    "roberta": Text(50265),
    "tiny_resnet": Dense("image", (3, 32, 32)),
    "tiny_efficientnet": Dense("image", (3, 64, 64)),
    "tiny_convnext": Dense("image", (3, 64, 64)),
    "tiny_vit": Dense("image", (3, 32, 32)),
    "tiny_bert": Text(50),
    "tiny_gpt2": Text(101, masked=False, output="logits"),
    "tiny_whisper": Dense("features", (80, 100), output="last_hidden_state"),
}


def size_for(model: str, batch: int, sequence: int) -> Size:
    """A size that fits the model: the sequence length is dropped where there is no such axis."""
    return Size(batch, sequence if isinstance(SIGNATURES[model], Text) else None)


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """The relative L2 error; infinite for a wrong shape or a value that is not finite."""
    if actual.shape != expected.shape:
        return float("inf")
    difference = actual.astype(np.float32) - expected
    squares = [np.square(values).sum(dtype=np.float64) for values in (difference, expected)]
    error = float(np.sqrt(squares[0] / squares[1]))
    return error if np.isfinite(error) else float("inf")
