"""The GPU benchmark: everything is prepared side by side, then has the GPU to itself in turn."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import os
import re
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import propfan
from bench.engines import record_build, record_timings
from bench.report import one_line
from bench.suite import PROPFAN, Case, Result, Settings, Timing
from bench.workers import Worker, core_count, progress


def _info(device: str) -> propfan.DeviceInfo:
    return next(info for info in propfan.devices() if info.device == (device if ":" in device else f"{device}:0"))


def hardware(device: str) -> str:
    """A GPU that stands in for another generation says so in its name."""
    return _info(device).name


def details(device: str) -> str:
    """Its compute capability, multiprocessors, driver and compiler."""
    return _info(device).details


def architecture(device: str) -> int:
    """86 for compute capability 8.6."""
    major, minor = re.findall(r"\d+", details(device))[:2]
    return 10 * int(major) + int(minor)


class MemoryGauge:
    """Measures a process's GPU memory by what its end gives back, whichever allocator it used."""

    def __init__(self, index: int) -> None:
        self._driver: ctypes.CDLL | None = None
        with contextlib.suppress(OSError):
            driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
            if not (
                driver.cuInit(0)
                or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), index)
                or driver.cuCtxSetCurrent(context)
            ):
                self._driver = driver

    def released_since(self, free_bytes: int | None) -> int | None:
        """`free_bytes` was free on the device while the process ran. Nothing if the driver does not tell."""
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        if not (self._driver and free_bytes) or self._driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)):
            return None
        return free.value - free_bytes if free.value > free_bytes else None


def share_cores_among_compilers(count: int) -> None:
    """For the processes that start after this, of which `count` will compile a peer at once."""
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(max(1, core_count() // count)))


def _in_fp16(case: Case, results: Mapping[Case, Result]) -> list[Timing]:
    """Propfan's time for the same case in FP16, if this run has it."""
    twins = (result for other, result in results.items() if (str(other), other.precision) == (str(case), "fp16"))
    ours = (timing for result in twins for timing in result.timings if timing.contender == PROPFAN)
    return [dataclasses.replace(timing, contender="Propfan in FP16") for timing in ours]


def run(cases: Sequence[Case], settings: Settings, results: list[Result]) -> None:
    """Appends to `results` as it goes, so that an interrupted run keeps what it measured."""
    share_cores_among_compilers(len(cases))
    os.environ.setdefault("OMP_NUM_THREADS", "2")

    def start(job: str, wanted: bool, among: Sequence[Case] = cases) -> dict[Case, Worker]:
        return {case: Worker(job, case, settings) for case in among if wanted}

    deadline = time.monotonic() + settings.timeout
    in_pytorch = [case for case in cases if not case.is_quantised]
    peers = start("bench.gpu_jobs:peers_job", settings.with_peers, in_pytorch)
    with ThreadPoolExecutor() as pool:
        exported = pool.submit(settings.complete_workspace, cases)
        builders = start("bench.engines:build_job", settings.with_propfan)
        timers = start("bench.gpu_jobs:propfan_job", settings.with_propfan)
        memory = MemoryGauge(settings.gpu_index)
        for worker in (*peers.values(), *builders.values(), *timers.values()):
            worker.wait_until_ready(deadline)
        exported.result()
    progress("all is prepared")

    by_case = {case: Result(str(case), case.group) for case in cases}

    def build(case: Case) -> bool:
        return case in builders and record_build(builders[case], case, settings, by_case[case])

    built: dict[Case, bool] = {}
    if settings.parallel_builds:
        with ThreadPoolExecutor(len(cases)) as pool:
            built = dict(zip(cases, pool.map(build, cases), strict=True))
    for case, result in by_case.items():
        results.append(result)
        if case in peers:
            figures = record_timings(peers[case], "PyTorch", settings.timeout, result)
            result.peer_compile_seconds = figures.get("compile_seconds")
            result.peer_gpu_bytes = memory.released_since(figures.get("free_bytes"))
        if case.is_quantised:
            result.timings += _in_fp16(case, by_case)
        if built[case] if built else build(case):
            figures = record_timings(timers[case], PROPFAN, settings.timeout, result)
            result.load_seconds = figures.get("load_seconds")
            result.gpu_bytes = memory.released_since(figures.get("free_bytes"))
        progress(one_line(result))
