"""Results as a Markdown table and as JSON."""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import Sequence
from typing import Any

from bench.suite import PROPFAN, Result, Timing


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


def one_line(result: Result) -> str:
    parts = [f"{timing.contender} {timing.problem or _time(timing) + ' ms'}" for timing in result.timings]
    if result.build_seconds is not None:
        parts.append(f"build {result.build_seconds:.1f} s")
    return f"{result.case}: {', '.join(parts)}"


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


def as_json(setting: dict[str, Any], results: Sequence[Result]) -> dict[str, Any]:
    cases = [dataclasses.asdict(result) | {"speedup": speedup(result)} for result in results]
    return {"setting": setting, "summary": summary(results), "cases": cases}


def as_markdown(setting: dict[str, Any], results: Sequence[Result]) -> str:
    contenders = {timing.contender: None for result in results for timing in result.timings}
    columns = sorted(contenders, key=lambda name: name == PROPFAN)
    rows = []
    for result in results:
        ours = _timing(result, PROPFAN)
        rows.append(
            [
                result.case,
                *(_time(_timing(result, name)) for name in columns),
                _number(speedup(result), ".2f"),
                _number(ours.error if ours else None, ".1e"),
                _number(result.build_seconds, ".1f"),
                _number(result.load_seconds, ".2f"),
                _number(result.engine_bytes, ".1f", 1e6),
                _number(result.onnx_bytes, ".1f", 1e6),
            ]
        )
    header = ["case", *columns, "best peer / Propfan", "error", "build s", "load s", "engine MB", "ONNX MB"]
    lines = [", ".join(f"{key} {value}" for key, value in setting.items()) + ". Median milliseconds.", ""]
    lines += [table(header, rows), ""]
    if totals := summary(results):
        lines.append(
            f"Geometric mean {totals['geometric_mean']:.2f} over {totals['cases_compared']} of {len(results)} cases; "
            f"the worst is {totals['worst_case']} at {totals['worst']:.2f}."
        )
    for result in results:
        lines += [f"- {result.case}, {item.contender}: {item.problem}" for item in result.timings if item.problem]
    return "\n".join(lines) + "\n"
