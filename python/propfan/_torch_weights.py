"""Notices that the weights of a module have changed, mostly without reading them.

A tensor's version counter misses writes through `.data`. So its memory is marked copy-on-write, with no second owner:
PyTorch then clears the mark, and copies nothing, when anything asks to write there. Writers that never ask are the
libraries that share the memory, and a CUDA graph. What they can reach is compared with a copy.
"""

import functools
import gc
import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from propfan._types import Array

_is_marked = torch._C._is_cow_tensor

# `data_ptr` would clear the mark.
_address: Callable[[Any], int] = getattr(torch.Tensor, "const_data_ptr", None) or (
    lambda tensor: torch._C._data_address(tensor) + tensor.storage_offset() * tensor.element_size()
)


def to_bytes(tensor: Any) -> Array:
    """A dense copy on the host."""
    dense = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
    return np.asarray(dense.reshape(-1).view(torch.uint8)) if dense.numel() else np.empty(0, np.uint8)


class Watch:
    """Over the values that some tensors had when it was made."""

    _latest_marking = object()  # a mark that another Watch has put back would hide a write
    _replays = 0  # of any CUDA graph, since the first Watch over a GPU's memory

    def __init__(self, tensors: Sequence[Any]) -> None:
        self._digest = _digest(tensors)
        self._on_gpu = [index for index, tensor in enumerate(tensors) if tensor.is_cuda]
        self._gpu_copy: _Copy | None = None  # made once there has been a replay
        self._seen_replays = Watch._replays
        self._holders: list[tuple[int, int]] = []
        self._exported: set[int] = set()
        if self._on_gpu:
            _count_replays()
        self._mark(tensors)

    def is_unchanged(self, tensors: Sequence[Any]) -> bool:
        has_marks = (
            self._marking is Watch._latest_marking
            and all(map(_is_marked, self._marked))
            and list(map(_address, tensors)) == self._addresses
        )
        has_replayed = self._seen_replays != Watch._replays and bool(self._on_gpu)
        if has_marks and not has_replayed:
            return self._exposed_copy is None or self._exposed_copy.matches(tensors)
        if has_marks and torch.cuda.is_current_stream_capturing():
            return True  # nothing runs yet, and nothing may wait
        if has_marks and self._gpu_copy:
            self._seen_replays = Watch._replays
            return all(copy.matches(tensors) for copy in (self._gpu_copy, self._exposed_copy) if copy)
        # Some readers ask for the right to write too.
        if _digest(tensors) != self._digest:
            return False
        if has_replayed:
            self._gpu_copy = _Copy(tensors, self._on_gpu)
        self._mark(tensors)
        return True

    def _mark(self, tensors: Sequence[Any]) -> None:
        self._marked = []
        for tensor in tensors:
            if not _is_marked(tensor) and _put_mark(tensor):
                Watch._latest_marking = object()
        if (holders := list(map(_count_holders, tensors))) != self._holders:  # the search is slow
            self._holders, self._exported = holders, _find_exported(tensors)
        exposed = []
        for index, tensor in enumerate(tensors):
            if _is_marked(tensor) and tensor.untyped_storage()._cdata not in self._exported:
                self._marked.append(tensor.detach())
            elif tensor.numel():
                exposed.append(index)
        self._exposed_copy = _Copy(tensors, exposed) if exposed else None
        self._addresses = list(map(_address, tensors))
        self._marking = Watch._latest_marking
        self._seen_replays = Watch._replays


class _Copy:
    """The bytes of the tensors at some places of a list, on the device of the first."""

    def __init__(self, tensors: Sequence[Any], places: Sequence[int]) -> None:
        self._places = places
        self._bytes = self._join(tensors)

    def matches(self, tensors: Sequence[Any]) -> bool:
        return bool(torch.equal(self._join(tensors), self._bytes))

    def _join(self, tensors: Sequence[Any]) -> Any:
        device = tensors[self._places[0]].device
        parts = [tensors[place].detach().contiguous().view(-1).view(torch.uint8).to(device) for place in self._places]
        filling = parts[0].new_zeros(-sum(part.numel() for part in parts) % 8)
        return torch.cat([*parts, filling]).view(torch.int64)  # words compare faster


def _put_mark(tensor: Any) -> bool:
    """Only memory from PyTorch's allocator can be marked. A checkpoint that is mapped from its file moves there."""
    try:
        torch._lazy_clone(tensor.detach())
    except RuntimeError:
        if not (tensor.is_cpu and _is_private_file(_address(tensor))):
            return False
        with torch.inference_mode(tensor.is_inference()):
            tensor.data = tensor.data.clone()
        torch._lazy_clone(tensor.detach())
    return True


def _is_private_file(address: int) -> bool:
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, rights, _, _, inode, *_ = line.split()
        if inode != b"0" and rights.endswith(b"p"):
            start, end = (int(number, 16) for number in span.split(b"-"))
            if start <= address < end:
                return True
    return False


def _count_holders(tensor: Any) -> tuple[int, int]:
    """Of its memory and of the tensor itself, besides the tensor and their Python objects."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) - 2, tensor._use_count() - 1


def _find_exported(tensors: Sequence[Any]) -> set[int]:
    """The storages of which NumPy or DLPack may have handed out an address.

    DLPack holds a tensor that needs no gradient, from C++. NumPy holds one from Python, and fixes the storage's size.
    """
    shared = {tensor.untyped_storage()._cdata for tensor in tensors if _count_holders(tensor)[0]}
    candidates = list(tensors)
    if shared:
        plain = (each for each in gc.get_objects() if type(each) is torch.Tensor and torch._C._has_storage(each))
        candidates += [each for each in plain if each.untyped_storage()._cdata in shared]
    storages = [tensor.untyped_storage() for tensor in tensors]
    exported = {storage._cdata for storage in storages if not storage.resizable()} & shared
    held = (each for each in candidates if each._use_count() > 1 and not each.requires_grad)
    return exported | {each.untyped_storage()._cdata for each in held}


@functools.cache
def _count_replays() -> None:
    """PyTorch has no hook for the replays of all graphs."""
    replay = torch.cuda.CUDAGraph.replay

    @functools.wraps(replay)
    def counted(*arguments: Any, **keywords: Any) -> Any:
        Watch._replays += 1
        return replay(*arguments, **keywords)

    torch.cuda.CUDAGraph.replay = counted


def _digest(tensors: Sequence[Any]) -> bytes:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(to_bytes(tensor).data)
    return digest.digest()
