"""Queues a context's runs on PyTorch's current stream, and brings their errors back without holding up the stream."""

import warnings
import weakref
from collections.abc import Mapping
from typing import Any

import torch

from propfan._context import Context
from propfan._error import Error

# A caller who always stays ahead of the GPU loses one launch's time in so many.
_MOST_UNCHECKED_RUNS = 64

_streams: dict[tuple[int, int], Any] = {}


def current_stream(device: Any) -> Any:
    """As `torch.cuda.current_stream`, which is slow to make its result."""
    key = device.index, torch._C._cuda_getCurrentRawStream(device.index)
    if key not in _streams:
        _streams[key] = torch.cuda.current_stream(device)
    return _streams[key]


class StreamRuns:
    """The first run is waited for. The error of a later one is raised by the first call that finds the GPU idle."""

    def __init__(self, context: Context, device: Any) -> None:
        self._context = context
        self._device = device
        self._finished = torch.cuda.Event()
        self._is_first = True
        self.was_captured = False
        self._unchecked = 0
        weakref.finalize(self, _warn_of_last_error, context)

    def enqueue(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> None:
        stream = current_stream(self._device)
        handle = stream.cuda_stream
        if torch.cuda.is_current_stream_capturing():
            self.was_captured = True
            self._context._enqueue_in_stream_order(inputs, outputs, handle)
            return
        if self._unchecked >= _MOST_UNCHECKED_RUNS or (self._unchecked and self._finished.query()):
            self._unchecked = 0
            try:
                self._context.wait()
            except Error as error:
                raise Error(error.code, f"in an earlier call: {error}") from None
        self._context._enqueue_in_stream_order(inputs, outputs, handle)
        if self._is_first:
            self._context.wait()
            self._is_first = False
            return
        self._finished.record(stream)
        self._unchecked += 1


def _warn_of_last_error(context: Context) -> None:
    """When the engine goes or the process ends, no call is left to raise it."""
    try:
        context.wait()
    except Error as error:
        warnings.warn(f"a call of a compiled module gave a wrong result: {error}", RuntimeWarning, stacklevel=1)
