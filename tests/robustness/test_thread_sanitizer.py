"""Runs the C++ tests in a build with ThreadSanitizer."""

import os
import subprocess

import pytest

from support import ROOT


@pytest.mark.slow
def test_no_data_races():
    variables = os.environ | {"PROPFAN_PRESET": "threads", "PROPFAN_CUDA": "0"}
    subprocess.run([ROOT / "dev", "build", "propfan_tests"], env=variables, check=True)
    # A report makes the exit status 66. One test starts threads after a fork, which the sanitizer refuses by default.
    variables["TSAN_OPTIONS"] = "die_after_fork=0"
    command = [ROOT / "build-threads/bin/propfan_tests", "--gtest_brief=1"]
    result = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
