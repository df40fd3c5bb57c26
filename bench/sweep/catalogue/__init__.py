"""The architectures of the sweep, one size of each. Widths and input sizes are those of published models."""

from bench.sweep.catalogue import audio, classifiers, diffusion, multimodal, text, vision

ENTRIES = tuple(entry for part in (classifiers, vision, text, audio, multimodal, diffusion) for entry in part.ENTRIES)
