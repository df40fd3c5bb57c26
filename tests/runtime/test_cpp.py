"""Runs the C++ tests in tests/cpp."""

import subprocess

from support import BUILD


def test_cpp_tests_pass():
    result = subprocess.run([BUILD / "bin/propfan_tests", "--gtest_brief=1"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
