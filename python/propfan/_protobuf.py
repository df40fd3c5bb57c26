"""Protobuf's wire format, so that neither protobuf nor onnx is a dependency."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

Message: TypeAlias = bytes | memoryview


class Reader:
    """Raises ValueError at the end of the data."""

    def __init__(self, data: Message) -> None:
        self.rest = memoryview(data)

    def take(self, size: int) -> memoryview:
        if size > len(self.rest):
            raise ValueError("it ends too early")
        taken, self.rest = self.rest[:size], self.rest[size:]
        return taken

    def number(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def varint(self) -> int:
        value = 0
        for shift in range(0, 64, 7):
            byte = self.number(1)
            value |= (byte & 127) << shift
            if byte < 128:
                return value
        raise ValueError("a number is too long")


def split(message: Message) -> Iterator[tuple[int, int | memoryview, memoryview]]:
    """Each field's number, its value, and all its bytes."""
    reader = Reader(message)
    while start := reader.rest:
        number, wire_type = divmod(reader.varint(), 8)
        value = reader.varint() if wire_type == 0 else reader.take({1: 8, 5: 4}.get(wire_type) or reader.varint())
        yield number, value, start[: len(start) - len(reader.rest)]


def fields(message: Message, number: int, kind: type) -> Iterator[Any]:
    """The values of one field, which are of the `kind` int or memoryview."""
    return (value for found, value, _ in split(message) if found == number and isinstance(value, kind))


def nested(message: Message, path: Sequence[int]) -> Iterator[memoryview]:
    """The messages or strings at a path of field numbers."""
    for value in fields(message, path[0], memoryview):
        yield from nested(value, path[1:]) if path[1:] else [value]


def edited(message: Message, path: Sequence[int], edit: Callable[[Message], Message]) -> Message:
    """A copy in which `edit` has replaced each message at a path of field numbers."""
    if not path:
        return edit(message)
    return b"".join(
        field(number, edited(value, path[1:], edit)) if number == path[0] and isinstance(value, memoryview) else whole
        for number, value, whole in split(message)
    )


def field(number: int, value: int | Message) -> bytes:
    """The bytes of one field. A number must not be negative."""
    if isinstance(value, int):
        return _varint(number * 8) + _varint(value)
    return _varint(number * 8 + 2) + _varint(len(value)) + value


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)
