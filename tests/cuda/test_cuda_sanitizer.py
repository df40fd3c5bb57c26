"""Runs each form of each hand-written GPU kernel once under compute-sanitizer, with no tuning, which would be slow."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

from support.generations import multiplies, stand_in_for
from support.kernel_cases import CLUSTER_CASES, COMMON_CASES, HOPPER_CASES, MMA_CASES, build_case

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

RUN = "import numpy, propfan; propfan.load('engine', device='cuda', tuning='never').run(dict(numpy.load('inputs.npz')))"


CASES = [
    *(("sm_90", case) for case in HOPPER_CASES + CLUSTER_CASES),
    *((None, case) for case in COMMON_CASES),
    *((generation, case) for generation in ("sm_75", "sm_89") for case in MMA_CASES if multiplies(generation, case[1])),
    *(("sm_75", case) for case in COMMON_CASES if case[0].startswith(("flash", "exact"))),
]


@pytest.mark.parametrize(
    ("generation", "case"), CASES, ids=[f"{name or 'own'} {case[0]} {case[1]}" for name, case in CASES]
)
def test_no_stray_access_and_no_race(generation, case, tmp_path, monkeypatch):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("compute-sanitizer is not on the path")
    if generation:
        stand_in_for(generation, monkeypatch)
    engine, inputs = build_case(case, monkeypatch)
    engine.save(tmp_path / "engine")
    np.savez(tmp_path / "inputs", **inputs)
    for tool in ("memcheck", "racecheck"):
        command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "9", sys.executable, "-c", RUN]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
        assert result.returncode == 0 and "SUMMARY: 0 " in result.stdout, result.stdout[:3000] + result.stderr
