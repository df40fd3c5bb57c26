"""Other ways to export the catalogue: with another exporter, and with dynamic image sizes and lengths throughout."""

from __future__ import annotations

from dataclasses import dataclass, replace

from bench.sweep.entries import Entry, Input

TORCHSCRIPT, DYNAMO = "torchscript", "dynamo"
EXPORTER_CHOICES = ("usual", "other", TORCHSCRIPT, DYNAMO)


def _free_axes(port: Input) -> dict[int, str]:
    """The axes that are an image's size or a length, by their position after the batch."""
    rank = len(port.shape)
    if port.kind != "signal":
        return {0: "sequence"} if rank == 1 else {}
    if rank >= 3:
        return {rank - 2: "height", rank - 1: "width"}
    if rank == 2 and port.shape[0] == 1:
        return {1: "samples"}
    return {0: "context"} if port.name == "encoder_hidden_states" else {}


def _other_size(axis: str, size: int) -> int:
    stride = 32 if size >= 128 else 8  # most networks need a multiple of theirs
    return {"height": size - stride, "width": size + stride}.get(axis, size * 3 // 4)


def with_dynamic_sizes(entry: Entry, varied: bool) -> Entry:
    """Makes the image sizes and lengths dynamic that the entry fixes. Unless `varied`, they keep their one value."""
    axes, inputs = dict(entry.axes), []
    for port in entry.inputs:
        shape = list(port.shape)
        for position, axis in _free_axes(port).items():
            if isinstance(size := shape[position], int):
                shape[position] = axis
                axes[axis] = (size, _other_size(axis, size) if varied else size)
        inputs.append(replace(port, shape=tuple(shape)))
    return replace(entry, inputs=tuple(inputs), axes=axes)


@dataclass(frozen=True)
class Variant:
    exporter: str = "usual"
    dynamic: bool = False

    def suffix(self) -> str:
        """For the folder of its results."""
        return ("" if self.exporter == "usual" else f"-{self.exporter}") + ("-dynamic" if self.dynamic else "")

    def exporters(self, entry: Entry) -> tuple[str, ...]:
        """Those to try, in order."""
        usual, other = (DYNAMO, TORCHSCRIPT) if entry.dynamo else (TORCHSCRIPT, DYNAMO)
        return {"usual": (usual, other), "other": (other,)}.get(self.exporter, (self.exporter,))

    def entries(self, entry: Entry) -> tuple[Entry, ...]:
        """What to try first, and then what to try if the architecture or its export takes only one size."""
        varied = with_dynamic_sizes(entry, varied=True)
        if not self.dynamic or varied == entry:
            return (entry,)
        # TorchScript writes the arithmetic for any size all the same. Dynamo refuses an axis that it finds to be fixed.
        is_traced = self.exporters(entry)[0] == TORCHSCRIPT
        return varied, with_dynamic_sizes(entry, varied=False) if is_traced else entry
