"""Notices that the weights of a module have changed, without reading them at every call.

A tensor's version counter misses writes through `.data`. So its memory is marked copy-on-write, with no second owner:
PyTorch then clears the mark, and copies nothing, when anything asks to write there.
"""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from propfan._types import Array

_is_marked = torch._C._is_cow_tensor


def to_bytes(tensor: Any) -> Array:
    """A dense copy on the host."""
    dense = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
    return np.asarray(dense.reshape(-1).view(torch.uint8)) if dense.numel() else np.empty(0, np.uint8)


class Watch:
    """Over the values that some tensors had when it was made."""

    _latest_marking = object()  # a mark that another Watch has put back would hide a write

    def __init__(self, tensors: Sequence[Any]) -> None:
        self._digest = _digest(tensors)
        self._mark(tensors)

    def is_unchanged(self, tensors: Sequence[Any]) -> bool:
        if (
            self._marking is Watch._latest_marking
            and all(map(_is_marked, self._aliases))
            and all(map(torch.Tensor.is_set_to, tensors, self._aliases))
        ):
            return True
        # Some readers ask for the right to write too.
        if _digest(tensors) != self._digest:
            return False
        self._mark(tensors)
        return True

    def _mark(self, tensors: Sequence[Any]) -> None:
        for tensor in tensors:
            if _is_marked(tensor):
                continue
            Watch._latest_marking = object()
            try:
                torch._lazy_clone(tensor.detach())
            except RuntimeError:  # only memory from PyTorch's allocator can be marked, which a mapped file is not
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data = tensor.data.clone()
                torch._lazy_clone(tensor.detach())
        self._aliases = [tensor.detach() for tensor in tensors]
        self._marking = Watch._latest_marking


def _digest(tensors: Sequence[Any]) -> bytes:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(to_bytes(tensor).data)
    return digest.digest()
