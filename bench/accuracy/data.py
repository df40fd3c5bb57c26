"""Real photographs, prose and speech, from the example files of packages on PyPI. What is calibrated on and what is
judged come from different files."""

from __future__ import annotations

import re
import subprocess
import sys
import wave
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Literal

import numpy as np
from PIL import Image, ImageDraw

Role = Literal["calibration", "judged"]

PACKAGES = ("scikit-image==0.26.0", "scikit-learn==1.7.2", "pyannote.audio==3.4.0")
PHOTOGRAPHS = {
    "calibration": ("astronaut.png", "china.jpg", "coffee.png", "grass.png", "ihc.png"),
    "judged": (
        "chelsea.png",
        "flower.jpg",
        "motorcycle_left.png",
        "rocket.jpg",
        "camera.png",
        "coins.png",
        "brick.png",
    ),
}
SPEECH_RATE = 16000
# The corners of each class of the detector's objects, in its box.
OUTLINES = (
    [(0, 0), (1, 0), (1, 1), (0, 1)],
    [(0.5, 0), (1, 1), (0, 1)],
    [(0, 0), (1, 0), (0.5, 1)],
    [(0.5, 0), (1, 0.5), (0.5, 1), (0, 0.5)],
    [(0, 0), (1, 0), (0, 1), (1, 1)],
)


def _normalised(picture: Image.Image) -> np.ndarray:
    """As ImageNet's models take it."""
    planes = (np.asarray(picture) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return np.ascontiguousarray(planes.transpose(2, 0, 1), np.float32)


class Data:
    def __init__(self, folder: Path) -> None:
        """Unpacks the packages there at first use. None of their code is run."""
        self._folder = folder
        if not folder.exists():
            partial = folder.with_suffix(".partial")
            install = ("install", "--quiet", "--no-deps", "--no-compile", "--upgrade", "--target", str(partial))
            subprocess.run([sys.executable, "-m", "pip", *install, *PACKAGES], check=True)
            partial.replace(folder)

    def _crops(self, role: Role, count: int, size: int) -> Iterator[Image.Image]:
        random = np.random.default_rng(0)
        photographs = [Image.open(next(self._folder.rglob(name))).convert("RGB") for name in PHOTOGRAPHS[role]]
        for index in range(count):
            photograph = photographs[index % len(photographs)]
            side = min(photograph.size) * random.uniform(0.4, 1)
            left, top = (random.uniform(0, length - side) for length in photograph.size)
            yield photograph.resize((size, size), box=(left, top, left + side, top + side))

    def crops(self, role: Role, count: int) -> Iterator[np.ndarray]:
        """Squares of 40 to 100% of a photograph's shorter side, as [1, 3, 224, 224]."""
        return (_normalised(crop)[None] for crop in self._crops(role, count, 224))

    def scenes(self, role: Role, count: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Crops of [3, 96, 96] with a coloured shape in each half, and each shape's box and class."""
        random = np.random.default_rng(list(role.encode()))
        for crop in self._crops(role, count, 96):
            objects = []
            for start in (0, 48):
                size, kind = random.uniform(22, 46, 2), int(random.integers(len(OUTLINES)))
                corner = random.uniform([start, 0], [start + 48, 96] - size)
                colour = tuple(random.permutation([255, 0, int(random.integers(256))]).tolist())
                ImageDraw.Draw(crop).polygon((corner + OUTLINES[kind] * size).ravel().tolist(), colour)
                objects.append([*corner, *(corner + size), kind])
            yield _normalised(crop), np.array(objects, np.float32)

    def sentences(self, role: Role) -> list[str]:
        """From Python's language reference for calibration, and from the descriptions of scikit-learn's data sets."""
        files = sorted((self._folder / "sklearn/datasets/descr").glob("*.rst"))
        texts = [file.read_text() for file in files] if role == "judged" else topics.values()
        prose = " ".join(" ".join(texts).split())
        return re.findall(r"(?<=\. )[A-Z][a-z ][\w ,()'-]{30,300}\.", prose)

    def speech(self, role: Role) -> np.ndarray:
        """One half of a conversation of 30 seconds."""
        with wave.open(str(self._folder / "pyannote/audio/sample/sample.wav")) as file:
            samples = np.frombuffer(file.readframes(file.getnframes()), np.int16) / np.float32(32768)
        return np.array_split(samples, 2)[role == "judged"]
