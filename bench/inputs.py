"""What each model takes and returns, and seeded inputs for it. Needs NumPy alone."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Size:
    """The values of a model's dynamic axes. Only models of text or of frames have a sequence axis."""

    batch: int
    sequence: int | None = None

    def __str__(self) -> str:
        return f"{self.batch}x{self.sequence}" if self.sequence else str(self.batch)


def _normal(random: np.random.Generator, *shape: int) -> np.ndarray:
    """Exact in FP16, so that contenders of every precision see the same numbers."""
    return random.standard_normal(shape, dtype=np.float32).astype(np.float16).astype(np.float32)


@dataclass(frozen=True)
class Dense:
    """One float input, of which only the batch axis is dynamic."""

    name: str
    sample_shape: tuple[int, ...]
    output: str = "logits"

    def axes(self) -> dict[str, list[str]]:
        return {self.name: ["batch"]}

    def make(self, size: Size) -> Arrays:
        return {self.name: _normal(np.random.default_rng(size.batch), size.batch, *self.sample_shape)}


@dataclass(frozen=True)
class Frames:
    """A sequence of float vectors."""

    width: int
    output: str

    def axes(self) -> dict[str, list[str]]:
        return {"frames": ["batch", "sequence"]}

    def make(self, size: Size) -> Arrays:
        assert size.sequence is not None
        return {"frames": _normal(np.random.default_rng(size.batch), size.batch, size.sequence, self.width)}


@dataclass(frozen=True)
class Denoising:
    """Latents, a time step and a prompt's embedding, all of static shapes."""

    batch: int
    output: str = "noise"

    def axes(self) -> dict[str, list[str]]:
        return {"latents": [], "timestep": [], "prompt": []}

    def make(self, size: Size) -> Arrays:
        random = np.random.default_rng(size.batch)
        return {
            "latents": _normal(random, self.batch, 4, 64, 64),
            "timestep": np.full(self.batch, 500, np.float32),
            "prompt": _normal(random, self.batch, 77, 768),
        }


@dataclass(frozen=True)
class Text:
    """Token ids and, for encoders, a mask. If `padded`, that hides up to a quarter of each row."""

    vocabulary: int
    masked: bool = True
    output: str = "last_hidden_state"
    padded: bool = True

    def axes(self) -> dict[str, list[str]]:
        names = ["input_ids", "attention_mask"] if self.masked else ["input_ids"]
        return {name: ["batch", "sequence"] for name in names}

    def make(self, size: Size) -> Arrays:
        assert size.sequence is not None
        random = np.random.default_rng([size.batch, size.sequence])
        ids = random.integers(1, self.vocabulary, (size.batch, size.sequence))
        if not self.masked:
            return {"input_ids": ids}
        if not self.padded:
            return {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        lengths = size.sequence - random.integers(0, size.sequence // 4 + 1, (size.batch, 1))
        lengths[-1] = size.sequence - size.sequence // 4
        mask = (np.arange(size.sequence) < lengths).astype(np.int64)
        return {"input_ids": ids * mask, "attention_mask": mask}


Signature = Dense | Frames | Denoising | Text

# Those of `bench.wide_models`.
WIDE_SIGNATURES: dict[str, Signature] = {
    "deberta": Text(20000, padded=False),
    "deeplab": Dense("image", (3, 512, 512)),
    "densenet121": Dense("image", (3, 224, 224)),
    "depth_anything": Dense("image", (3, 518, 518), output="depth"),
    "dinov2": Dense("image", (3, 518, 518), output="last_hidden_state"),
    "esrgan": Dense("image", (3, 256, 256), output="upscaled"),
    "gemma3": Text(20000, padded=False),
    "hifigan": Frames(80, output="waveform"),
    "modernbert": Text(20000, padded=False),
    "qwen3": Text(20000, padded=False),
    "rtdetr": Dense("image", (3, 640, 640)),
    "sam": Dense("image", (3, 1024, 1024), output="last_hidden_state"),
    "sd_unet": Denoising(batch=2),
    "sd_vae": Dense("latents", (4, 64, 64), output="image"),
    "segformer": Dense("image", (3, 512, 512)),
    "swin_t": Dense("image", (3, 224, 224)),
    "t5_encoder": Text(20000, padded=False),
    "unet3d": Dense("volume", (1, 128, 128, 128)),
    "wav2vec2": Dense("waveform", (160000,)),
}

SIGNATURES: dict[str, Signature] = WIDE_SIGNATURES | {
    "resnet50": Dense("image", (3, 224, 224)),
    "efficientnet": Dense("image", (3, 224, 224)),
    "convnext": Dense("image", (3, 224, 224)),
    "vit": Dense("image", (3, 224, 224)),
    "bert": Text(30522),
    "minilm": Text(30522),
    "gpt2": Text(50257, masked=False, output="logits"),
    "gpt2_uncached": Text(50257, masked=False, output="logits"),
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


def dynamic_axes(model: str) -> set[str]:
    return {axis for names in SIGNATURES[model].axes().values() for axis in names}


def size_for(model: str, batch: int, sequence: int) -> Size:
    """A size that fits the model: the sequence length is dropped where there is no such axis."""
    return Size(batch, sequence if "sequence" in dynamic_axes(model) else None)


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """The relative L2 error; infinite for a wrong shape or a value that is not finite."""
    if actual.shape != expected.shape:
        return float("inf")
    difference = actual.astype(np.float32) - expected
    squares = [np.square(values, dtype=np.float64).sum() for values in (difference, expected)]
    error = float(np.sqrt(squares[0] / squares[1]))
    return error if np.isfinite(error) else float("inf")
