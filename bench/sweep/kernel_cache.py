"""A cache that lets all workers share compiled kernels."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, MutableMapping
from pathlib import Path

ENGINE_MAGIC = b"\x89PROPFAN"


class KernelCache(MutableMapping[str, bytes]):
    """A folder with a file for each entry. It drops whole engines, which are large and would be read only once."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def __getitem__(self, key: str) -> bytes:
        try:
            return (self._folder / key).read_bytes()
        except FileNotFoundError:
            raise KeyError(key) from None

    def __setitem__(self, key: str, value: bytes) -> None:
        if not value.startswith(ENGINE_MAGIC):
            partial = self._folder / f".{os.getpid()}.{threading.get_ident()}"
            partial.write_bytes(value)
            partial.replace(self._folder / key)

    def __delitem__(self, key: str) -> None:
        try:
            (self._folder / key).unlink()
        except FileNotFoundError:
            raise KeyError(key) from None

    def __iter__(self) -> Iterator[str]:
        return (path.name for path in self._folder.glob("[!.]*"))

    def __len__(self) -> int:
        return sum(1 for _ in self)
