"""Drives Tacotron 2's encoder, decoder step and postnet in a loop whose state never leaves the device.

    python examples/tacotron2.py "Hello, world." [--checkpoint FILE] [--device cuda]

It needs torch and torchaudio, which export the three ONNX files. The checkpoint is the state dict of torchaudio's
character-based Tacotron 2; without one the weights are random, and only the timing means anything.
"""

import argparse
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchaudio.models import Tacotron2

import propfan

SYMBOLS = "_-!'(),.:;? abcdefghijklmnopqrstuvwxyz"

# What one step hands to the next, with the size of the second axis; None is the length of the text.
STATE = {
    "frame": 80,
    "attention_hidden": 1024,
    "attention_cell": 1024,
    "decoder_hidden": 1024,
    "decoder_cell": 1024,
    "weights": None,
    "weights_sum": None,
    "context": 512,
}


class Part(torch.nn.Module):
    def __init__(self, model: Tacotron2) -> None:
        super().__init__()
        self.model = model


class Encoder(Part):
    def forward(self, tokens: torch.Tensor, lengths: torch.Tensor) -> Any:
        memory = self.model.encoder(self.model.embedding(tokens).transpose(1, 2), lengths)
        padding = torch.arange(tokens.shape[1]) >= lengths[:, None]
        return memory, self.model.decoder.attention_layer.memory_layer(memory), padding


class DecoderStep(Part):
    def forward(self, frame: torch.Tensor, *rest: torch.Tensor) -> Any:
        # The published model keeps the prenet's dropout on; it is left out here, so that a run can be repeated.
        for layer in self.model.decoder.prenet.layers:
            frame = layer(frame).relu()
        # `decode` adds to one of its arguments in place.
        frame, gate, *state = self.model.decoder.decode(frame, *(tensor.clone() for tensor in rest))
        return frame, *state, gate.sigmoid()


class Postnet(Part):
    def forward(self, frames: torch.Tensor) -> Any:
        return frames + self.model.postnet(frames)


def first_state(batch: int, length: int, device: str = "cpu") -> dict[str, torch.Tensor]:
    return {name: torch.zeros(batch, size or length, device=device) for name, size in STATE.items()}


def export(model: Tacotron2, folder: Path) -> None:
    """Writes encoder.onnx, step.onnx and postnet.onnx, for any batch and any length of text."""
    text = {"tokens": torch.ones(2, 7, dtype=torch.int64), "lengths": torch.tensor([7, 5])}
    encoded = dict(zip(("memory", "keys", "padding"), Encoder(model)(**text), strict=True))
    parts = {
        "encoder": (Encoder, text, list(encoded)),
        "step": (DecoderStep, first_state(2, 7) | encoded, [*(f"next_{name}" for name in STATE), "stop"]),
        "postnet": (Postnet, {"frames": torch.zeros(2, 80, 9)}, ["spectrogram"]),
    }
    axis_names = {2: "batch", 7: "length", 9: "time"}
    for name, (part, inputs, outputs) in parts.items():
        axes = {
            key: {axis: axis_names[size] for axis, size in enumerate(tensor.shape) if size in axis_names}
            for key, tensor in inputs.items()
        }
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                part(model).eval(),
                tuple(inputs.values()),
                folder / f"{name}.onnx",
                input_names=list(inputs),
                output_names=outputs,
                dynamic_axes=axes,
                dynamo=False,
            )


class Synthesiser:
    def __init__(self, folder: Path, device: str | None = None) -> None:
        self.encoder, self.step, self.postnet = (
            propfan.build(folder / f"{name}.onnx", device=device).make_context()
            for name in ("encoder", "step", "postnet")
        )

    def __call__(self, texts: list[str], device: str, most_frames: int = 400, threshold: float = 0.5) -> np.ndarray:
        """Mel spectrograms for texts that are sorted from the longest down. `device` is PyTorch's name for it."""
        ids = [torch.tensor([SYMBOLS.index(letter) for letter in text.lower() if letter in SYMBOLS]) for text in texts]
        tokens = torch.nn.utils.rnn.pad_sequence(ids, batch_first=True).to(device)
        # With inputs on a GPU, the outputs stay there, and go straight into the next run.
        encoded = self.encoder.run({"tokens": tokens, "lengths": torch.tensor(list(map(len, ids)), device=device)})
        state: dict[str, Any] = first_state(len(texts), tokens.shape[1], device)
        stopped = torch.zeros(len(texts), 1, dtype=torch.bool, device=device)
        frames: list[torch.Tensor] = []
        while len(frames) < most_frames and not stopped.all():
            outputs = self.step.run(state | encoded)
            state = {name: outputs[f"next_{name}"] for name in STATE}
            frames.append(torch.from_dlpack(state["frame"]))
            stopped |= torch.from_dlpack(outputs["stop"]) > threshold
        spectrogram = self.postnet.run({"frames": torch.stack(frames, dim=2)})["spectrogram"]
        return np.asarray(torch.from_dlpack(spectrogram).cpu())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text")
    parser.add_argument("--checkpoint", type=Path)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    model = Tacotron2(n_symbol=len(SYMBOLS)).eval().requires_grad_(False)
    if options.checkpoint:
        model.load_state_dict(torch.load(options.checkpoint, map_location="cpu"))
    with tempfile.TemporaryDirectory() as folder:
        export(model, Path(folder))
        synthesise = Synthesiser(Path(folder), options.device)
    start = time.perf_counter()
    spectrogram = synthesise([options.text], options.device)
    print(f"{spectrogram.shape[2]} frames in {time.perf_counter() - start:.2f} s on {options.device}")


if __name__ == "__main__":
    main()
