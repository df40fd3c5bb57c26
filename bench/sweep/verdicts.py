"""Decides whether an engine's outputs are right, and what an error from it means. Needs NumPy alone."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import propfan
from bench.inputs import Arrays, relative_error
from bench.suite import ERROR_BOUNDS

RIGHT, WRONG, REFUSED, CRASHED, NOT_EXPORTED = VERDICTS = ("right", "wrong", "refused", "crashed", "not exported")
PRECISIONS = ("fp32", "fp16")

# A sensitive model may be this many times as far off as PyTorch's own rounding puts it. In FP16 both round the same
# stored values. In FP32 the error is that of the sums, and one order of summation is several times worse than another.
NOISE_FACTORS = {"fp32": 10, "fp16": 2}
# The least relative distance between the outputs for two samples: several times the bound for FP16.
LEAST_SENSITIVITY = 0.05

REFUSALS = ("unsupported", "invalid_model", "invalid_input", "invalid_argument")


@dataclass(frozen=True)
class Outcome:
    verdict: str
    note: str = ""
    # Those of the output that is nearest to its bound, or furthest beyond it.
    error: float | None = None
    bound: float | None = None
    overflow: bool = False

    def __str__(self) -> str:
        error = "" if self.error is None else f" {self.error:.1e}"
        return self.verdict + (" (overflow)" if self.overflow else error)


def outcome_of(error: BaseException) -> Outcome:
    """For an exception from building or running an engine."""
    code = error.code if isinstance(error, propfan.Error) else type(error).__name__
    return Outcome(REFUSED if code in REFUSALS else CRASHED, f"{code}: {' '.join(str(error).split())[:300]}")


def sensitivity(outputs: Arrays, batch: int) -> float:
    """How far apart the results for two samples of a batch are, in the output where they differ most."""
    samples = [values.reshape(batch, -1) for values in outputs.values() if values.size % batch == 0]
    return max((relative_error(rows[0], rows[1]) for rows in samples if rows[1].any()), default=0.0)


def _errors(actual: Arrays, expected: Arrays) -> dict[str, float]:
    with np.errstate(all="ignore"):
        return {name: relative_error(actual[name], values) for name, values in expected.items()}


def _compare(actual: Arrays, expected: Arrays, bounds: dict[str, float], remark: str = "") -> Outcome:
    errors = _errors(actual, expected)
    worst = max(errors, key=lambda name: errors[name] / bounds[name])
    error, bound = errors[worst], bounds[worst]
    if error <= bound:
        return Outcome(RIGHT, remark, error, bound)
    if actual[worst].shape != expected[worst].shape:
        return Outcome(WRONG, f"{worst} has the shape {actual[worst].shape}, not {expected[worst].shape}")
    if not np.isfinite(error):
        return Outcome(WRONG, f"{worst} is not finite")
    return Outcome(WRONG, f"{worst} is beyond {bound:.1e}", error, bound)


def judge(
    precision: str,
    actual: Arrays,
    expected: Arrays,
    rounded_otherwise: Callable[[], Arrays | None],
    second_opinion: Callable[[], Arrays | None] | None = None,
) -> Outcome:
    """Compares each output with FP32 PyTorch's by its relative L2 error.

    The two functions are slow, so they are called only for a result that is not right without them. They return None
    if they fail. `rounded_otherwise` gives PyTorch's outputs in FP64 when FP32 is judged, and in FP16 when that is:
    their distance from `expected` is the noise of that precision. `second_opinion` gives ONNX Runtime's outputs.
    """
    if precision == "fp16":
        for name, values in actual.items():
            if not np.isfinite(values).all():
                return Outcome(WRONG, f"{name} is not finite", overflow=True)
    bounds = dict.fromkeys(expected, ERROR_BOUNDS[precision])
    outcome = _compare(actual, expected, bounds)
    if outcome.verdict == RIGHT:
        return outcome

    if (other := rounded_otherwise()) is not None:
        for name, noise in _errors(other, expected).items():
            if np.isfinite(noise):
                bounds[name] = max(bounds[name], NOISE_FACTORS[precision] * noise)
        outcome = _compare(actual, expected, bounds, "within PyTorch's own noise")
        if outcome.verdict == RIGHT:
            return outcome

    if second_opinion is None:
        return outcome
    if (opinion := second_opinion()) is None:
        remark = "ONNX Runtime cannot run the file"
    elif _compare(opinion, expected, bounds).verdict == RIGHT:
        remark = "ONNX Runtime agrees with PyTorch"
    else:
        by_file = _compare(actual, opinion, bounds, "by ONNX Runtime; the export differs from PyTorch")
        if by_file.verdict == RIGHT:
            return by_file
        remark = "ONNX Runtime differs from both"
    if other is None:
        remark += "; PyTorch's noise is unknown"
    return Outcome(WRONG, f"{outcome.note}; {remark}", outcome.error, outcome.bound)
