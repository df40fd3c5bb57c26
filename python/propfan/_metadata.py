"""What an ONNX model says of itself, as ONNX Runtime's `get_modelmeta` gives it."""

import mmap
import os
from dataclasses import dataclass, field

from propfan._protobuf import Message, fields, nested

# Field numbers from onnx.proto.
_PRODUCER, _DOMAIN, _VERSION, _DESCRIPTION, _GRAPH, _PROPERTY = 2, 4, 5, 6, 7, 14  # of a model
_GRAPH_NAME, _GRAPH_DESCRIPTION = 2, 10
_KEY, _VALUE = 1, 2


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str = ""
    graph_name: str = ""
    graph_description: str = ""
    domain: str = ""
    description: str = ""
    version: int = 2**63 - 1  # ONNX Runtime's mark for none
    custom_metadata_map: dict[str, str] = field(default_factory=dict)


def read_metadata(model: str | bytes) -> ModelMetadata | None:
    """Of a valid model. None for a pipe, which has been read already."""
    if isinstance(model, bytes):
        return _parse(model)
    if not os.path.isfile(model):
        return None
    with open(model, "rb") as file:
        return _parse(memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)))


def _text(message: Message, *path: int) -> str:
    return str(next(nested(message, path), b""), errors="replace")


def _parse(model: Message) -> ModelMetadata:
    return ModelMetadata(
        producer_name=_text(model, _PRODUCER),
        graph_name=_text(model, _GRAPH, _GRAPH_NAME),
        graph_description=_text(model, _GRAPH, _GRAPH_DESCRIPTION),
        domain=_text(model, _DOMAIN),
        description=_text(model, _DESCRIPTION),
        version=next(fields(model, _VERSION, int), ModelMetadata.version),
        custom_metadata_map={_text(entry, _KEY): _text(entry, _VALUE) for entry in nested(model, [_PROPERTY])},
    )
