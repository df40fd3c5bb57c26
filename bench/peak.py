"""What a GPU can do at best: a bare loop of mma.sync, which touches no memory, and a large copy."""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

import torch

from bench.gpu_jobs import time_runs


class Instruction(NamedTuple):
    name: str
    architecture: int
    """The first that has it."""
    multiply_adds: int
    words: tuple[int, int, int]
    """Of the sums, the left operand and the right one, in each thread."""


# For each precision, the best comes first.
INSTRUCTIONS = {
    "fp16": [
        Instruction("m16n8k16.row.col.f32.f16.f16.f32", 80, 2048, (4, 4, 2)),
        Instruction("m16n8k8.row.col.f32.f16.f16.f32", 75, 1024, (4, 2, 1)),
    ],
    "int8": [
        Instruction("m16n8k32.row.col.s32.s8.s8.s32", 80, 4096, (4, 4, 2)),
        Instruction("m8n8k16.row.col.s32.s8.s8.s32", 75, 1024, (2, 1, 1)),
    ],
}
SIDE = 4  # a warp multiplies so many left operands by as many right ones
THREADS = 256
TURNS = 2000


def _source(instruction: Instruction) -> str:
    """Each thread loads its operands from `data`, and stores its sums there."""
    sums, left, right = instruction.words
    operands, results = SIDE * (left + right), SIDE * SIDE * sums

    def group(name: str, first: int, count: int) -> str:
        return "{" + ", ".join(f"%{name}{first + i}" for i in range(count)) + "}"

    def multiply(i: int) -> str:
        own = group("sum", i * sums, sums)
        a, b = group("word", i // SIDE * left, left), group("word", SIDE * left + i % SIDE * right, right)
        return f"mma.sync.aligned.{instruction.name} {own}, {a}, {b}, {own};"

    lines = [
        f".version 7.0\n.target sm_{instruction.architecture}\n.address_size 64",
        ".visible .entry loop(.param .u64 data) {",
        f".reg .b32 %word<{operands}>, %sum<{results}>, %turn; .reg .b64 %at; .reg .pred %more;",
        "ld.param.u64 %at, [data]; mov.u32 %turn, %tid.x; mad.wide.u32 %at, %turn, 4, %at; mov.u32 %turn, 0;",
        *(f"ld.global.b32 %word{i}, [%at + {4 * THREADS * i}];" for i in range(operands)),
        *(f"mov.b32 %sum{i}, 0;" for i in range(results)),
        "again:",
        *map(multiply, range(SIDE * SIDE)),
        f"add.u32 %turn, %turn, 1; setp.lt.u32 %more, %turn, {TURNS}; @%more bra again;",
        *(f"st.global.b32 [%at + {4 * THREADS * (operands + i)}], %sum{i};" for i in range(results)),
        "ret; }",
    ]
    return "\n".join(lines)


def _call(function: str, *arguments: Any) -> None:
    if status := getattr(ctypes.CDLL("libcuda.so.1"), function)(*arguments):
        raise RuntimeError(f"{function} failed with the status {status}")


def mma_rate(precision: str, architecture: int) -> float:
    """Operations per second on random operands, with the best instruction of that architecture, such as 86."""
    instruction = next(each for each in INSTRUCTIONS[precision] if each.architecture <= architecture)
    data = torch.randn(256 * THREADS, dtype=torch.float16, device="cuda")
    module, kernel, address = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p(data.data_ptr())
    _call("cuModuleLoadData", ctypes.byref(module), _source(instruction).encode())
    _call("cuModuleGetFunction", ctypes.byref(kernel), module, b"loop")
    blocks: int = 2 * torch.cuda.get_device_properties(data.device).multi_processor_count
    parameters = (ctypes.c_void_p * 1)(ctypes.addressof(address))
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    milliseconds, _ = time_runs(
        lambda: _call("cuLaunchKernel", kernel, blocks, 1, 1, THREADS, 1, 1, 0, stream, parameters, None), 30
    )
    _call("cuModuleUnload", module)
    return 2e3 * blocks * THREADS / 32 * TURNS * SIDE * SIDE * instruction.multiply_adds / milliseconds


def copy_rate() -> float:
    """Bytes per second, read and written together."""
    source, target = torch.randn(2, 1 << 26, device="cuda")
    return 2e3 * int(source.nbytes) / time_runs(lambda: target.copy_(source), 30)[0]
