"""The cases that are timed, the settings of a run, and the form of its results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path

from bench.inputs import SIGNATURES, Arrays, Denoising, Size, dynamic_axes
from bench.workers import run_job
from bench.workspace import Workspace

PROPFAN = "Propfan"
ONNX_RUNTIME = "ONNX Runtime"
EAGER, EAGER_GRAPH = "eager", "eager + graph"
COMPILED_PLAIN, COMPILED = "compiled", "compiled + graph"

# The largest relative L2 error against FP32 PyTorch that counts as right.
ERROR_BOUNDS = {"fp32": 1e-4, "tf32": 1e-2, "fp16": 1e-2, "bf16": 8e-2}
# In place of a precision: the INT8 file that ONNX Runtime's static quantiser writes, built with no option.
QDQ = "qdq"
ERROR_BOUNDS[QDQ] = 1e-1
# Calibrated on the case's own input.
EIGHT_BITS = {"int8": 1e-1, "fp8": 2e-1}
ERROR_BOUNDS |= EIGHT_BITS


@dataclass(frozen=True)
class Case:
    model: str
    size: Size
    precision: str
    group: str = ""  # cases of one group share a table and a mean

    def __str__(self) -> str:
        return f"{self.model}:{self.size}"

    @staticmethod
    def parse(name: str, default_precision: str, group: str) -> Case:
        """Reads MODEL:SIZE or MODEL:SIZE@PRECISION."""
        rest, _, precision = name.partition("@")
        model, _, size = rest.partition(":")
        axes = 2 if model in SIGNATURES and "sequence" in dynamic_axes(model) else 1
        sizes = [int(part) if part.isdecimal() else 0 for part in size.split("x")]
        if model not in SIGNATURES or len(sizes) != axes or 0 in sizes or precision not in ("", *ERROR_BOUNDS):
            raise ValueError(
                f"expected a case such as resnet50:8 or bert:1x128@tf32, got '{name}'; models: {', '.join(SIGNATURES)}"
            )
        signature = SIGNATURES[model]
        if isinstance(signature, Denoising) and sizes != [signature.batch]:
            raise ValueError(f"{model} has static shapes, so its only case is {model}:{signature.batch}")
        precision = precision or default_precision
        return Case(model, Size(*sizes), precision, f"{group}, {precision.upper()}")

    @property
    def output(self) -> str:
        return SIGNATURES[self.model].output

    @property
    def float_precision(self) -> str:
        """That of its inputs and outputs on a GPU."""
        return "fp16" if self.precision in EIGHT_BITS else "fp32" if self.precision == QDQ else self.precision

    @property
    def is_quantised(self) -> bool:
        """PyTorch has no such mode, so the peer on a GPU is Propfan's FP16 engine of the same case."""
        return self.precision in (*EIGHT_BITS, QDQ)

    def inputs(self) -> Arrays:
        return SIGNATURES[self.model].make(self.size)

    def dims(self) -> dict[str, tuple[int, int, int]]:
        """Ranges from 1, with the case as `opt`."""
        sizes = {"batch": self.size.batch, "sequence": self.size.sequence}
        return {name: (1, size, size) for name, size in sizes.items() if size and name in dynamic_axes(self.model)}


GPU_CASES = (
    "resnet50:1", "resnet50:8", "resnet50:64",
    "efficientnet:1", "efficientnet:64",
    "convnext:64",
    "vit:1", "vit:64",
    "bert:1x128", "bert:32x128",
    "minilm:1x32", "minilm:64x128",
    "gpt2_uncached:8x512",
    "whisper:1",
)  # fmt: skip
# Many kinds of architectures, one case each.
WIDE_CASES = (
    "deberta:8x256", "deeplab:1", "densenet121:16", "depth_anything:1", "dinov2:4", "esrgan:1", "gemma3:4x1024",
    "hifigan:1x500", "modernbert:2x4096", "qwen3:4x1024", "rtdetr:1", "sam:1", "sd_unet:2", "sd_vae:1", "segformer:1",
    "swin_t:32", "t5_encoder:8x512", "unet3d:1", "wav2vec2:1",
)  # fmt: skip
CPU_CASES = ("resnet50:1", "efficientnet:1", "convnext:1", "bert:1x128", "minilm:1x32", "minilm:8x128")

# Models and sizes that nothing was tuned on, and the suite's main models at full precision.
OTHER_MODELS = ("mobilenet:3", "resnext:3", "deit:3", "roberta:3x77")
OTHER_CPU_PRECISIONS = (f"resnet50:1@{QDQ}",)
OTHER_PRECISIONS = tuple(
    f"{case}@{precision}" for precision in ("fp32", "tf32") for case in ("resnet50:8", "bert:1x128", "bert:32x128")
)
OTHER_PRECISIONS += ("resnet50:1@int8", "resnet50:64@int8", f"resnet50:64@{QDQ}", "bert:1x128@fp8", "bert:32x128@fp8")


def select(suites: Mapping[str, Sequence[str]], choices: Sequence[str], precision: str) -> list[Case]:
    """A choice is a model of the suites, a pattern over their cases, or any one case. Each suite is a group."""
    titles = {name: title for title, suite in suites.items() for name in suite}
    names: list[str] = []
    for choice in choices:
        names += [name for name in titles if fnmatch(name, choice) or name.startswith(f"{choice}:")] or [choice]
    groups = {name: titles.get(name.partition("@")[0], "outside the suite") for name in names}
    return list(dict.fromkeys(Case.parse(name, precision, group) for name, group in groups.items()))


@dataclass(frozen=True)
class Settings:
    workspace: Workspace
    device: str
    exporter: str
    threads: int
    rounds: int
    timeout: float
    with_propfan: bool
    with_peers: bool
    parallel_builds: bool

    @property
    def gpu_index(self) -> int:
        return int(self.device.partition(":")[2] or 0)

    def onnx_path(self, case: Case) -> Path:
        return self.workspace.onnx(case.model, f"{self.exporter}.{QDQ}" if case.precision == QDQ else self.exporter)

    def engine_path(self, case: Case) -> Path:
        return self.workspace.engine(case.model, f"{case.size}.{case.precision}")

    def complete_workspace(self, cases: Sequence[Case]) -> None:
        sizes = {case.model: list({other.size for other in cases if other.model == case.model}) for case in cases}
        self.workspace.complete(sizes, [self.exporter], self.timeout)
        for case in cases:
            if case.precision == QDQ and not self.onnx_path(case).exists():
                run_job("bench.cpu:quantise_job", case, self, timeout=self.timeout)


@dataclass
class Timing:
    """One contender on one case. It has a time or a problem, never both."""

    contender: str
    milliseconds: float | None = None
    error: float | None = None
    problem: str = ""

    @staticmethod
    def judged(contender: str, milliseconds: float, error: float, precision: str, half_error: float = 0) -> Timing:
        """Random weights make some models sensitive, so twice `half_error`, PyTorch's own in FP16, is allowed."""
        if error < max(ERROR_BOUNDS[precision], 2 * half_error if precision == "fp16" else 0):
            return Timing(contender, milliseconds, error)
        return Timing(contender, problem=f"wrong result: relative error {error:.2g}")


@dataclass
class Result:
    case: str
    group: str
    timings: list[Timing] = field(default_factory=list)
    build_seconds: float | None = None
    load_seconds: float | None = None
    engine_bytes: int | None = None
    onnx_bytes: int | None = None
    peer_compile_seconds: float | None = None
    # What a process that runs the case holds on the GPU, with its CUDA context; the peer's is "compiled + graph".
    gpu_bytes: int | None = None
    peer_gpu_bytes: int | None = None
    # How many layers of each kind chose each tactic.
    tactics: dict[str, int] = field(default_factory=dict)
    # On the CPU, of a fresh process that loads the file and runs it once; the peer is ONNX Runtime.
    first_result_seconds: float | None = None
    peer_first_result_seconds: float | None = None
    peak_bytes: int | None = None
    peer_peak_bytes: int | None = None
    two_thread_speedup: float | None = None
