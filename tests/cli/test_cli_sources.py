"""No command replaces a file that it reads."""

import os
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest

from support import assert_close, parse_model, random_array

WEIGHTS, X = random_array(32, 32, seed=1), random_array(2, 32, seed=2)
TRTEXEC = "trtexec --onnx=m.onnx --warmUp=0 --duration=0"


def save_with_data(graph, path, location):
    onnx.save(parse_model(graph, {"w": WEIGHTS}), path, save_as_external_data=True, location=location)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_with_data("g (float[n, 32] x) => (float[n, 32] y) { y = MatMul(x, w) }", "m.onnx", "m.data")
    for folder in ("samples", "case", "report"):
        os.mkdir(folder)
    save_with_data("g (float[n, 32] x) => (float[n, 32] y) { y = Frobnicate(x, w) }", "report/m.onnx", "results.txt")
    np.savez("s.npz", x=X)
    np.savez("samples/0.npz", x=X)
    np.save("x.npy", X)
    onnx.save_tensor(onnx.numpy_helper.from_array(X), "case/input_0.pb")
    onnx.save_tensor(onnx.numpy_helper.from_array(np.zeros_like(X)), "case/output_0.pb")
    Path("c.json").write_text('{"x": [-4, 4], "y": [-20, 20]}')
    Path("link").symlink_to(".")


def contents():
    return {Path(folder, name): Path(folder, name).read_bytes() for folder, _, names in os.walk(".") for name in names}


@pytest.mark.parametrize(
    "command",
    [
        "build m.onnx -o m.data",
        "build m.onnx -o link/m.data",
        "build m.onnx --samples s.npz -o s.npz",
        "build m.onnx --samples samples -o samples/0.npz",
        "export m.onnx --precision fp16 -o m.data",
        "calibrate m.onnx --samples s.npz -o s.npz",
        "calibrate m.onnx --samples s.npz -o m.data",
        "run m.onnx --samples s.npz --outputs s.npz",
        "run m.onnx --input x=x.npy --outputs x.npy",
        "run m.onnx --inputs case --outputs case",
        "run m.onnx --inputs case --outputs case/input_0.pb",
        "profile m.onnx --precision int8 --calibration-cache c.json --trace c.json",
        "profile m.onnx --html page.html --trace m.data",
        "capability report/m.onnx -o report",
        f"{TRTEXEC} --saveEngine=engine --exportTimes=m.data",
        f"{TRTEXEC} --saveEngine=x.npy --loadInputs=x:x.npy",
    ],
)
def test_a_source_is_never_replaced(cli, cache_dir, command):
    before = contents()
    for _ in range(2):  # the second finds its engine in the cache
        assert "would replace a file that this command reads" in cli(*shlex.split(command), status=2).stderr
        assert {path: data for path, data in contents().items() if path.parts[0] != cache_dir.name} == before


def test_a_calibration_cache_that_the_command_makes_is_a_source_too(cli):
    options = ["--precision", "int8", "--samples", "s.npz", "--calibration-cache", "new.json"]
    assert "would replace" in cli("build", "m.onnx", *options, "-o", "new.json", status=2).stderr
    assert Path("new.json").read_text().startswith("{")


def test_outputs_may_join_a_folder_of_inputs(cli):
    os.remove("case/output_0.pb")
    cli("run", "m.onnx", "--inputs", "case", "--outputs", "case")
    assert_close(onnx.numpy_helper.to_array(onnx.load_tensor("case/output_0.pb")), X @ WEIGHTS)


def test_the_command_still_mends_a_damaged_entry_of_the_cache(cli, cache_dir):
    cli("inspect", "m.onnx")
    [entry] = cache_dir.glob("*.built")
    whole = entry.read_bytes()
    entry.write_bytes(whole[:-99])
    cli("inspect", "m.onnx")
    assert entry.read_bytes() == whole
