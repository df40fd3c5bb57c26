"""Optimum's exports of real decoders, pretrained ones among them, and the examples that use them."""

import pytest

from support.packages import run_tests_with


@pytest.mark.slow
def test_decoders_from_optimum(monkeypatch):
    # PyTorch's Python has a newer huggingface_hub, whose plugin the one that Optimum needs lacks.
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    run_tests_with("applications", "tests/packages/decoder_cases.py")
