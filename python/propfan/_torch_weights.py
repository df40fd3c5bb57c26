"""Notices that the weights of a module have changed, by checksums of their memory.

Nothing less will do. A version counter misses writes through `.data`, and PyTorch knows of none by a CUDA graph, by
another library or process, or through an address that was taken before the module was compiled.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from propfan import _native, _torch_gpu_checksums
from propfan._types import Array

_HOST_CHUNK_BYTES = 1 << 20
_BYTES_FOR_A_THREAD = 4 << 20

_address = torch.Tensor.data_ptr


def to_bytes(tensor: Any) -> Array:
    """A dense copy on the host."""
    dense = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
    return np.asarray(dense.reshape(-1).view(torch.uint8)) if dense.numel() else np.empty(0, np.uint8)


class Watch:
    """Over the values that some tensors had when it was made. They are the same if `start` and `finish` both say so."""

    def __init__(self, tensors: Sequence[Any], threads: int) -> None:
        self._addresses = list(map(_address, tensors))
        chunks = cut([tensor for tensor in tensors if tensor.is_cpu], _HOST_CHUNK_BYTES, 1)
        self._host = chunks.tobytes(), min(threads, int(chunks[:, 1].sum()) // _BYTES_FOR_A_THREAD)
        self._host_sums = _native.checksums(*self._host)
        self._gpus = []
        for device in {tensor.device for tensor in tensors if tensor.is_cuda and tensor.numel()}:
            own = [tensor for tensor in tensors if tensor.device == device]
            chunks = cut(own, _torch_gpu_checksums.CHUNK_BYTES, _torch_gpu_checksums.WORD_BYTES)
            self._gpus.append(_torch_gpu_checksums.GpuChecksums(chunks, device))

    def start(self, tensors: Sequence[Any]) -> bool:
        """Compares what is on the host, and starts to compare the rest."""
        if list(map(_address, tensors)) != self._addresses:
            return False
        if self._host_sums and _native.checksums(*self._host) != self._host_sums:
            return False
        for gpu in self._gpus:
            gpu.start()
        return True

    def finish(self) -> bool:
        answers = [gpu.finish() for gpu in self._gpus]  # each is waited for
        return all(answers)


def cut(tensors: Sequence[Any], chunk_bytes: int, word_bytes: int) -> Array:
    """Rows of an address and a number of bytes, in whole words, that cover the tensors' memory."""
    tables = [np.empty((0, 2), np.int64)]
    for tensor in filter(torch.numel, tensors):
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        start, end = _address(tensor), _address(tensor) + (last + 1) * tensor.element_size()
        starts = np.arange(start - start % word_bytes, end, chunk_bytes, dtype=np.int64)
        tables.append(np.stack([starts, np.minimum(end + -end % word_bytes - starts, chunk_bytes)], axis=1))
    return np.concatenate(tables)
