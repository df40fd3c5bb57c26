"""Runs the GPU's generated kernels on the host, with checks for overflow and for accesses out of bounds."""

import contextlib
import ctypes
import os
from unittest import mock

import propfan
from support.paths import BUILD

LIBRARY = BUILD / "lib/libpropfan_emulator.so"
DRY_RUN = {"PROPFAN_CUDA_DRY_RUN": "sm_90"}


def problem():
    """Why no kernel can be generated here; empty if they can."""
    if not LIBRARY.exists():
        return "built without the CUDA back end"
    with mock.patch.dict(os.environ, DRY_RUN):
        return next(info.problem for info in propfan.devices() if info.device == "cuda:0")


@contextlib.contextmanager
def use_device(device):
    """Gives the name to build for. Besides the library's own devices there is "emulator"."""
    if device != "emulator":
        yield device
        return
    emulate = ctypes.CDLL(str(LIBRARY)).propfan_emulate_gpu
    with mock.patch.dict(os.environ, DRY_RUN):
        emulate(True)
        try:
            yield "cuda"
        finally:
            emulate(False)
