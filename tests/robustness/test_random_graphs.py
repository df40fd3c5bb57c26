"""Random graphs, with near misses of every pattern that is rewritten, give ONNX Runtime's results on every device."""

import pytest

from random_graphs import check_seed


@pytest.mark.parametrize("first", range(0, 100, 20))
def test_a_few_graphs(device, first):
    for seed in range(first, first + 20):
        check_seed(seed, [device], ["model", "fp16"] if seed % 2 else ["model"])


@pytest.mark.slow
@pytest.mark.parametrize("first", range(100, 1100, 100))
def test_many_graphs(device, first):
    for seed in range(first, first + 100):
        check_seed(seed, [device], ["model", "fp16"])


@pytest.mark.parametrize("device", ["emulator"])
@pytest.mark.parametrize("first", range(0, 40, 10))
def test_generated_kernels_of_a_few_graphs(device, first):
    for seed in range(first, first + 10):
        check_seed(seed, [device], ["fp16" if seed % 2 else "model"])


@pytest.mark.parametrize("device", ["cpu", "emulator", "cuda"])
@pytest.mark.parametrize("first", range(0, 60, 10))
def test_graphs_of_real_sizes(device, first):
    for seed in range(first, first + 10):
        check_seed(seed, [device], ["fp16" if seed % 2 else "model"], largest=40_000_000)


@pytest.mark.parametrize("device", ["emulator", "cuda"])
@pytest.mark.parametrize("first", range(0, 26, 13))
def test_the_patterns_that_the_gpu_rewrites(device, first):
    for seed in range(first, first + 13):
        check_seed(seed, [device], ["fp16"], for_gpu=True)
