"""Compares the checksums of many tensors on a GPU in one launch, on PyTorch's current stream.

PyTorch has no such operator, and its own ways to add a kernel need a C compiler or the CUDA toolkit. This needs only
the NVRTC that it brings.
"""

import ctypes
import functools
from typing import Any

import torch

from propfan._error import Error
from propfan._torch_stream import current_stream
from propfan._types import Array

CHUNK_BYTES = 8192
WORD_BYTES = 16
_WARPS = 8  # of a block

_RECORD, _COMPARE, _ASSERT = range(3)
_SOURCE = b"""
using Word = unsigned long long;
enum Mode { record, compare, must_match };
struct Chunk { const ulonglong2* words; Word bytes; };
struct Job { const Chunk* chunks; Word* sums; int* has_changed; Word count; Word mode; };

// SplitMix64. It is one to one, so a change of one word always shows.
__device__ Word mix(Word x, unsigned place) {
  x += place * 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// A warp takes a chunk at a time. What it loads is evicted first, so that the engine's data stays in the cache.
extern "C" __global__ void __launch_bounds__(1024) checksums(Job job) {
  const unsigned lane = threadIdx.x % 32, warps = blockDim.x / 32;
  for (Word number = blockIdx.x * warps + threadIdx.x / 32; number < job.count; number += gridDim.x * warps) {
    const Chunk chunk = job.chunks[number];
    const unsigned count = chunk.bytes / 16;
    Word sum = 0;
    for (unsigned first = lane; first < count; first += 8 * 32) {
      ulonglong2 words[8];
#pragma unroll
      for (unsigned i = 0; i < 8; ++i) words[i] = __ldcs(chunk.words + min(first + i * 32, count - 1));
#pragma unroll
      for (unsigned i = 0; i < 8; ++i) {
        const unsigned place = 2 * (first + i * 32);
        if (place < 2 * count) sum += mix(words[i].x, place) + mix(words[i].y, place + 1);
      }
    }
    for (unsigned step = 16; step > 0; step /= 2) sum += __shfl_xor_sync(~0U, sum, step);
    if (lane != 0) continue;
    if (job.mode == record) {
      job.sums[number] = sum;
    } else if (job.sums[number] != sum) {
      assert(job.mode != must_match && "Propfan: weights have changed since this CUDA graph was captured");
      *job.has_changed = 1;
    }
  }
}
"""


class GpuChecksums:
    """Of the chunks that `_torch_weights.cut` gives, as they are when it is made.

    The kernel has the whole GPU, before the engine's kernels. So its answer comes as the engine starts, and the host
    has all of the engine's time to reach the next call. Beside them it would have to compete for multiprocessors.
    """

    def __init__(self, chunks: Array, device: Any) -> None:
        self._device = device
        self._kernel = _load(torch.cuda.get_device_capability(device))
        self._context = _primary_context(device.index)
        self._shape = -(-len(chunks) // _WARPS), 1, 1, 32 * _WARPS, 1, 1, 0
        self._done = torch.cuda.Event()
        self._is_pending = False
        table = torch.from_numpy(chunks).to(device)
        flag = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=True)
        self._memory = table, table.new_empty(len(chunks)), flag
        self._has_changed = flag.numpy()
        self._job = (ctypes.c_uint64 * 5)(*(part.data_ptr() for part in self._memory), len(chunks))
        self._arguments = (ctypes.c_void_p * 1)(ctypes.addressof(self._job))
        self._start(_RECORD)
        self.finish()

    def start(self) -> None:
        """The comparison follows what is on the current stream now."""
        if torch.cuda.is_current_stream_capturing():
            # No host code runs in a replay, so the device itself has to refuse.
            self._launch(_ASSERT, current_stream(self._device))
        else:
            self._start(_COMPARE)

    def finish(self) -> bool:
        """Waits for it, and says whether the memory has been the same each time."""
        if self._is_pending:
            self._done.synchronize()
            self._is_pending = False
        return not self._has_changed[0]

    def _start(self, mode: int) -> None:
        stream = current_stream(self._device)
        self._launch(mode, stream)
        self._done.record(stream)
        self._is_pending = True

    def _launch(self, mode: int, stream: Any) -> None:
        self._job[4] = mode
        driver, handle = _driver(), ctypes.c_void_p(stream.cuda_stream)
        # The default stream is that of the thread's context, which may be another GPU's, or none.
        _call(driver.cuCtxPushCurrent_v2, self._context)
        try:
            _call(driver.cuLaunchKernel, self._kernel, *self._shape, handle, self._arguments, None)
        finally:
            driver.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))


def compile_kernel(capability: tuple[int, int]) -> Any:
    """Returns the machine code."""
    nvrtc = ctypes.CDLL(f"libnvrtc.so.{str(torch.version.cuda).partition('.')[0]}")
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    _call(nvrtc.nvrtcCreateProgram, ctypes.byref(program), _SOURCE, b"propfan_checksums.cu", 0, None, None)
    try:
        _call(nvrtc.nvrtcCompileProgram, program, 1, (ctypes.c_char_p * 1)(b"-arch=sm_%d%d" % capability))
        _call(nvrtc.nvrtcGetCUBINSize, program, ctypes.byref(size))
        _call(nvrtc.nvrtcGetCUBIN, program, code := ctypes.create_string_buffer(size.value))
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return code


@functools.cache
def _load(capability: tuple[int, int]) -> ctypes.c_void_p:
    """A library's kernel belongs to no context: it runs in that of its stream."""
    library, kernel = ctypes.c_void_p(), ctypes.c_void_p()
    _call(_driver().cuLibraryLoadData, ctypes.byref(library), compile_kernel(capability), None, None, 0, None, None, 0)
    _call(_driver().cuLibraryGetKernel, ctypes.byref(kernel), library, b"checksums")
    return kernel


@functools.cache
def _primary_context(index: int) -> ctypes.c_void_p:
    """The one that PyTorch uses."""
    device, context = ctypes.c_int(), ctypes.c_void_p()
    _call(_driver().cuDeviceGet, ctypes.byref(device), index)
    _call(_driver().cuDevicePrimaryCtxRetain, ctypes.byref(context), device)
    return context


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(function: Any, *arguments: Any) -> None:
    if status := function(*arguments):
        raise Error("device", f"the weights cannot be checked: {function.__name__} failed with status {status}")
