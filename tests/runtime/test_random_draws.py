"""Random operators repeat where a seed says so, and nowhere else."""

import multiprocessing
import subprocess
import sys

import numpy as np
import pytest

import propfan
from support import parse_model

MODEL = parse_model(
    """g (float[64] x) => (float[64] free, float[64] one, float[64] two, float[64] kept) {
      free = RandomNormalLike(x)
      one = RandomNormalLike<seed = 1.0>(x)
      two = RandomNormalLike<seed = 2.0>(x)
      kept = Dropout<seed = 3>(x, half, yes)
    }""",
    {"half": np.float32(0.5), "yes": np.bool_(True)},
)
INPUTS = {"x": np.ones(64, np.float32)}


def repeated(first, second):
    return {name for name in first if np.array_equal(first[name], second[name])}


def test_only_nodes_with_a_seed_repeat_from_engine_to_engine(device):
    stored = propfan.build(MODEL, device="none").to_bytes()
    engine = propfan.load(stored, device=device)
    first = engine.run(INPUTS)
    assert repeated(first, propfan.load(stored, device=device).run(INPUTS)) == {"one", "two", "kept"}
    assert not repeated(first, engine.run(INPUTS))
    assert not np.array_equal(first["one"], first["two"])


def test_a_seeded_context_repeats_all_its_draws(device):
    contexts = [propfan.build(MODEL, device=device).make_context() for _ in range(2)]
    for context in contexts:
        context.seed(7)
    assert repeated(*(context.run(INPUTS) for context in contexts)) == {"free", "one", "two", "kept"}


def test_processes_draw_differently(tmp_path):
    propfan.build(MODEL, device="none").save(tmp_path / "engine")
    code = "import propfan; print(propfan.load('engine', device='cpu').run({'x': [1.0] * 64})['free'])"
    assert len({subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path) for _ in range(2)}) == 2


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_worker_draws_differently_from_a_context_that_it_inherits():
    engine, forking = propfan.build(MODEL, device="reference"), multiprocessing.get_context("fork")
    engine.run(INPUTS)
    results = forking.SimpleQueue()
    worker = forking.Process(target=lambda: results.put(engine.run(INPUTS)))
    worker.start()
    worker.join()
    assert worker.exitcode == 0
    assert repeated(results.get(), engine.run(INPUTS)) == {"one", "two", "kept"}


def test_verify_draws_alike_on_both_devices(cli, tmp_path):
    (tmp_path / "model.onnx").write_bytes(MODEL.SerializeToString())
    cli("verify", "model.onnx", "--device", "cpu", status=0)


def test_the_command_takes_a_seed(cli, tmp_path):
    (tmp_path / "model.onnx").write_bytes(MODEL.SerializeToString())

    def draws(*options):
        cli("run", "model.onnx", "--device", "cpu", "--outputs", "outputs.npz", *options)
        return np.load(tmp_path / "outputs.npz")["free"].tolist()

    assert draws("--seed", 5) == draws("--seed", 5) != draws("--seed", 6)
    assert draws() != draws()
