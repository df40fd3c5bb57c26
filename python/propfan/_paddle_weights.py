"""Checks that a .pdiparams file is whole. paddle2onnx, and Paddle too, would make up what it lacks."""

import json
import math
from collections.abc import Iterator
from typing import Any

from propfan._error import Error
from propfan._protobuf import Reader, fields

# By the numbers of VarType in Paddle's framework.proto.
_ELEMENT_BYTES = {0: 1, 1: 2, 2: 4, 3: 8, 4: 2, 5: 4, 6: 8, 20: 1, 21: 1, 22: 2, 23: 8, 24: 16, 32: 1, 33: 1}
_DENSE_TENSOR = 7


def _stored_count(weights: bytes) -> int:
    reader, count = Reader(weights), 0
    while reader.rest:
        reader.take(4)  # a version
        for _ in range(reader.number(8)):  # levels of sequence offsets
            reader.take(reader.number(8))
        reader.take(4)  # another version
        description = reader.take(reader.number(4))
        element_type = next(fields(description, 1, int), None)
        if element_type not in _ELEMENT_BYTES:
            raise ValueError(f"tensor {count} has no known type")
        reader.take(_ELEMENT_BYTES[element_type] * math.prod(fields(description, 2, int)))
        count += 1
    return count


def _names_in_pdmodel(program: bytes) -> Iterator[bytes]:
    for block in fields(program, 1, memoryview):
        for variable in fields(block, 3, memoryview):
            kinds = [kind for part in fields(variable, 2, memoryview) for kind in fields(part, 1, int)]
            if kinds == [_DENSE_TENSOR] and any(fields(variable, 3, int)):  # persistable
                yield from map(bytes, fields(variable, 1, memoryview))


def _names_in_json(program: bytes) -> list[str]:
    names: list[str] = []

    def note(item: dict[str, Any]) -> None:
        match item:
            case {"#": "p", "A": [*_, str(name)]}:
                names.append(name)

    json.loads(program, object_hook=note)
    return names


def check_weights(program: bytes, is_json: bool, weights: bytes) -> None:
    try:
        needed = len(set(_names_in_json(program) if is_json else _names_in_pdmodel(program)))
    except (ValueError, RecursionError) as error:
        raise Error("invalid_model", f"the Paddle model is cut off or damaged: {error}") from None
    try:
        stored = _stored_count(weights)
    except ValueError as error:
        raise Error("invalid_model", f"the .pdiparams file is cut off or damaged: {error}") from None
    if stored < needed:
        raise Error("invalid_model", f"the Paddle model has {needed} weights, but its .pdiparams file holds {stored}")
