"""PyTorch modules as engines. The cases need PyTorch, so they run in a Python that has it."""

import pytest

from support.packages import run_tests_with


@pytest.mark.slow
def test_pytorch():
    run_tests_with("torch")
