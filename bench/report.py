"""Results as a Markdown table and as JSON."""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import Callable, Sequence
from typing import Any

from bench.suite import COMPILED, ONNX_RUNTIME, PROPFAN, Result, Timing


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _number(value: float | None, pattern: str, unit: float = 1) -> str:
    return "" if value is None else format(value / unit, pattern)


def _time(timing: Timing | None) -> str:
    return "" if timing is None else "failed" if timing.problem else _number(timing.milliseconds, ".3f")


def _timing(result: Result, contender: str) -> Timing | None:
    return next((timing for timing in result.timings if timing.contender == contender), None)


def speedup(result: Result) -> float | None:
    """The best peer's time over Propfan's."""
    times = {timing.contender: timing.milliseconds for timing in result.timings if timing.milliseconds}
    ours = times.pop(PROPFAN, None)
    return min(times.values()) / ours if ours and times else None


def _over_onnx_runtime(result: Result) -> float | None:
    alone = [timing for timing in result.timings if timing.contender in (PROPFAN, ONNX_RUNTIME)]
    return speedup(dataclasses.replace(result, timings=alone))


def one_line(result: Result) -> str:
    parts = [f"{timing.contender} {timing.problem or _time(timing) + ' ms'}" for timing in result.timings]
    if result.build_seconds is not None:
        parts.append(f"build {result.build_seconds:.1f} s")
    return f"{result.case} ({result.group}): {', '.join(parts)}"


def summary(results: Sequence[Result]) -> dict[str, Any]:
    speedups = {result.case: ratio for result in results if (ratio := speedup(result))}
    if not speedups:
        return {}
    worst = min(speedups, key=speedups.__getitem__)
    return {
        "geometric_mean": statistics.geometric_mean(speedups.values()),
        "cases_compared": len(speedups),
        "worst_case": worst,
        "worst": speedups[worst],
    }


def _groups(results: Sequence[Result]) -> dict[str, list[Result]]:
    return {result.group: [other for other in results if other.group == result.group] for result in results}


def as_json(setting: dict[str, Any], results: Sequence[Result]) -> dict[str, Any]:
    cases = [dataclasses.asdict(result) | {"speedup": speedup(result)} for result in results]
    summaries = {name: summary(group) for name, group in _groups(results).items()}
    return {"setting": setting, "summary": summaries, "cases": cases}


_FIGURES: dict[str, Callable[[Result], str]] = {
    "best peer / Propfan": lambda result: _number(speedup(result), ".2f"),
    "ONNX Runtime / Propfan": lambda result: _number(_over_onnx_runtime(result), ".2f"),
    "1 thread / 2": lambda result: _number(result.two_thread_speedup, ".2f"),
    "error": lambda result: _number(ours.error if (ours := _timing(result, PROPFAN)) else None, ".1e"),
    "build s": lambda result: _number(result.build_seconds, ".1f"),
    "peer compile s": lambda result: _number(result.peer_compile_seconds, ".0f"),
    "load s": lambda result: _number(result.load_seconds, ".2f"),
    "engine MB": lambda result: _number(result.engine_bytes, ".1f", 1e6),
    "ONNX MB": lambda result: _number(result.onnx_bytes, ".1f", 1e6),
    "first result s": lambda result: _number(result.first_result_seconds, ".2f"),
    "ONNX Runtime's s": lambda result: _number(result.peer_first_result_seconds, ".2f"),
    "peak MB": lambda result: _number(result.peak_bytes, ".0f", 1e6),
    "ONNX Runtime's MB": lambda result: _number(result.peer_peak_bytes, ".0f", 1e6),
    "GPU MB": lambda result: _number(result.gpu_bytes, ".0f", 1e6),
    "peer GPU MB": lambda result: _number(result.peer_gpu_bytes, ".0f", 1e6),
}


def _section(name: str, results: Sequence[Result]) -> list[str]:
    names = {timing.contender for result in results for timing in result.timings}
    contenders = sorted(names, key=lambda name: (name == PROPFAN, name == COMPILED, name))
    figures = {title: cell for title, cell in _FIGURES.items() if any(map(cell, results))}
    rows = [
        [
            result.case,
            *(_time(_timing(result, each)) for each in contenders),
            *(cell(result) for cell in figures.values()),
        ]
        for result in results
    ]
    lines = ["", table([name, *contenders, *figures], rows), ""]
    if totals := summary(results):
        lines.append(
            f"Geometric mean {totals['geometric_mean']:.2f} over {totals['cases_compared']} of {len(results)} cases; "
            f"the worst is {totals['worst_case']} at {totals['worst']:.2f}."
        )
    if ratios := [ratio for result in results if (ratio := _over_onnx_runtime(result))]:
        lines.append(f"Against ONNX Runtime: {statistics.geometric_mean(ratios):.2f}, and at worst {min(ratios):.2f}.")
    for result in results:
        lines += [f"-  {result.case}, {item.contender}: {item.problem}" for item in result.timings if item.problem]
    return lines


def as_markdown(setting: dict[str, Any], results: Sequence[Result]) -> str:
    lines = [", ".join(f"{key} {value}" for key, value in setting.items()) + ". Median milliseconds."]
    for name, group in _groups(results).items():
        lines += _section(name, group)
    return "\n".join(lines) + "\n"
