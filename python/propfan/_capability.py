"""Says what keeps a model from being built."""

from dataclasses import dataclass, field

from propfan import _arguments, _native
from propfan._build import ModelProto, model_source
from propfan._types import Buffer, Path


@dataclass(frozen=True)
class Problem:
    """A node that keeps a model from being built."""

    node: str
    """Its name, or "#N" for the unnamed node at index N of its graph."""
    op_type: str
    """With the domain, unless that is ONNX's own; "input" for an input of the model."""
    reason: str
    stack: tuple[str, ...]
    """The function calls and subgraphs around it, outermost first, as "node (Operator)"."""
    index: int
    """In the file's main graph, of the node or the outermost one around it; -1 for an input."""


@dataclass(frozen=True)
class Piece:
    """A longest run of nodes that are all supported, or all not, as an ONNX model of its own."""

    supported: bool
    first_node: int
    last_node: int
    model: bytes = field(repr=False)


@dataclass(frozen=True)
class Capability:
    """What `capability` finds."""

    problems: list[Problem]
    """Empty if the model can be built."""
    pieces: list[Piece]
    """Run in this order, they compute the model."""


def capability(
    model: Path | Buffer | ModelProto, *, partition: bool = False, external_data_dir: Path = ""
) -> Capability:
    """Finds every node that `build` would refuse. With `partition`, cuts a model that has any into pieces."""
    folder = _arguments.path("external_data_dir", external_data_dir)
    problems, pieces = _native.capability(model_source(model), bool(partition), folder)
    return Capability([Problem(*fields) for fields in problems], [Piece(*fields) for fields in pieces])
