"""Checks of arguments, so that a wrong one gives an Error that names it."""

import operator
import os
from collections.abc import Mapping
from typing import Any

from propfan._error import Error


def refuse(name: str, expected: str, value: object) -> Error:
    shown = repr(value)
    return Error("invalid_argument", f"{name}: expected {expected}, got {shown if len(shown) <= 80 else type(value)}")


def count(name: str, value: Any, bits: int = 63) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise refuse(name, "a whole number", value) from None
    if not 0 <= number < 1 << bits:
        raise refuse(name, f"a number from 0 to 2**{bits} - 1", value)
    return number


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise refuse(name, "a str", value)
    return value


def path(name: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike) or "\0" in os.fsdecode(value):
        raise refuse(name, "a path", value)
    return os.fsdecode(value)


def by_name(name: str, value: Mapping[str, Any]) -> Mapping[str, Any]:
    if not isinstance(value, dict | Mapping):
        raise refuse(name, "a dict keyed by name", value)
    for key in value:
        if not isinstance(key, str):
            raise refuse(name, "names as keys", key)
    return value


def stream_handle(stream: object) -> int:
    if stream is None:
        return 0
    for attribute in ("cuda_stream", "ptr"):
        if (handle := getattr(stream, attribute, None)) is not None:
            return count("stream", handle, 64)
    return count("stream", stream, 64)
