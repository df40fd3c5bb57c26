"""Compiles each hand-written kernel for each generation, with no GPU, and checks it against that one's limits.

A dry run plans its launches, which fails for one that wants more dynamic shared memory than a block may have. The
assembler reports the rest.
"""

import re

import pytest

import propfan
from support.generations import dry_run_for, multiplies
from support.kernel_cases import CLUSTER_CASES, COMMON_CASES, MMA_CASES, build_case, convs

GENERATIONS = ["sm_75", "sm_80", "sm_86", "sm_89", "sm_100", "sm_120"]
MOST_SPILLED_BYTES = 64  # a few values that live across a main loop, but no accumulators


@pytest.fixture
def reports():
    """The assembler's, for each kernel that is compiled."""
    found = []
    propfan.set_logger(lambda _, message: "ptxas info" in message and found.append(message), "debug")
    yield found
    propfan.set_logger(None)


def assert_within_limits(reports, what):
    assert reports, what
    for report in reports:
        # Small kernels share a program, and so a report.
        figures = re.findall(r"(\d+) (?:bytes )?(registers|smem|stack frame)", report)
        limits = {"registers": 255, "smem": 48 << 10, "stack frame": MOST_SPILLED_BYTES}
        assert {"registers", "stack frame"} <= {name for _, name in figures}, f"{what}: {report}"
        assert all(int(count) <= limits[name] for count, name in figures), f"{what}: {report}"
    reports.clear()


@pytest.mark.parametrize("generation", GENERATIONS)
def test_every_kernel_fits(generation, reports, monkeypatch):
    dry_run_for(generation, monkeypatch)
    has_clusters = generation in ("sm_100", "sm_120")
    for case in MMA_CASES + COMMON_CASES + (CLUSTER_CASES if has_clusters else []):
        tactic, precision, make = case
        build_case((tactic, precision if multiplies(generation, precision) else "fp16", make), monkeypatch, cache=False)
        assert_within_limits(reports, f"{tactic} in {precision}")


def test_the_tuners_kernels_compile_for_the_oldest(reports, monkeypatch):
    dry_run_for("sm_75", monkeypatch)
    model, inputs = convs((1, 16, 9, 9), 16)
    propfan.build(model, device="cuda", precision="bf16", shapes={"x": inputs["x"].shape}, cache=False)
    assert any("compare_results" in report for report in reports)
    assert_within_limits(reports, "tuning")
