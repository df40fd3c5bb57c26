"""Optimum's exports of real decoders, pretrained ones among them, and the examples that use them."""

import pytest

from support.packages import run_tests_with


@pytest.mark.slow
def test_decoders_from_optimum():
    run_tests_with("applications", "tests/packages/decoder_cases.py")
