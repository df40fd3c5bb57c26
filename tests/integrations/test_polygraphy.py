"""Polygraphy's saved inputs as --inputs and --samples."""

import base64
import io
import json

import numpy as np
import onnx
import pytest

import propfan
from support import assert_close, parse_model, random_array
from support.packages import python_with, run


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    graph = "g (float[n, 4] x, int64[n] ids) => (float[n, 4] y) { rows = Gather(x, ids)  y = MatMul(rows, w) }"
    onnx.save(parse_model(graph, {"w": 2 * np.eye(4, dtype=np.float32)}), "model.onnx")


def encoded(array):
    file = io.BytesIO()
    np.save(file, array)
    return {"array": base64.b64encode(file.getvalue()).decode(), "polygraphy_class": "ndarray"}


def check_use_of(cli, runs, place="inputs.json"):
    """`place` holds `runs`, which have 2, 5 and 2 rows."""
    assert "3 runs; using the first" in cli("run", "model.onnx", "--inputs", place, "--outputs", "y.npy").stderr
    assert_close(np.load("y.npy"), 2 * runs[0]["x"][runs[0]["ids"]])
    assert "3 of 3 outputs match" in cli("verify", "model.onnx", place).stdout
    report = json.loads(cli("inspect", "model.onnx", "--samples", place, "--json").stdout)
    assert report["inputs"][0]["range"] == {"min": [2, 4], "opt": [2, 4], "max": [5, 4]}
    cli("calibrate", "model.onnx", "--samples", place, "-o", "ranges.json")
    highest = max(run["x"][run["ids"]].max() for run in runs)
    assert propfan.read_calibration("ranges.json")["rows"].high == pytest.approx(highest)


def make_runs():
    return [{"x": random_array(n, 4, seed=seed), "ids": np.arange(n)[::-1]} for seed, n in enumerate([2, 5, 2])]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_every_run_is_a_sample(cli, tmp_path, encoding):
    runs = make_runs()
    content = [{name: encoded(array) for name, array in each.items()} for each in runs]
    (tmp_path / "inputs.json").write_text(json.dumps(content), encoding)
    check_use_of(cli, runs)
    (tmp_path / "saved").mkdir()
    for number, each in zip([0, 9, 10], content, strict=True):
        (tmp_path / f"saved/{number}.json").write_text(json.dumps(each), encoding)
    check_use_of(cli, runs, "saved")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[{"x": ', "damaged JSON"),
        ("[]", "an empty one"),
        ("[" * 100_000 + "]" * 100_000, "arrays by name in run 0"),
        ('[{"x": [1, 2]}]', "'x' is not an encoded array"),
        ('[{"x": {"array": "?"}}]', "not base64"),
        ('[{"x": {"array": "AAAA"}}]', "array 'x'"),
        ('[{"x": {"tensor": "AAAA", "polygraphy_class": "Tensor"}}]', "PyTorch"),
        (json.dumps([{"image": encoded(np.ones(1))}]), "no input 'image'"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_files(cli, tmp_path, content, message):
    (tmp_path / "inputs.json").write_text(content)
    error = cli("run", "model.onnx", "--inputs", "inputs.json", status=2).stderr
    assert "inputs.json" in error and message in error


@pytest.mark.slow
def test_files_that_polygraphy_writes(cli, tmp_path):
    runs = make_runs()
    for number, arrays in enumerate(runs):
        np.savez(f"{number}.npz", **arrays)
    loader = "import numpy as np\ndef load_data():\n    return (dict(np.load(f'{i}.npz')) for i in range(3))"
    (tmp_path / "loader.py").write_text(loader)
    command = [python_with("polygraphy").with_name("polygraphy"), "run", "model.onnx", "--onnxrt"]
    run(*command, "--data-loader-script=loader.py", "--save-inputs=inputs.json", "--save-outputs=outputs.json")
    check_use_of(cli, runs)
    assert "--save-outputs" in cli("run", "model.onnx", "--inputs", "outputs.json", status=2).stderr
    run(*command, "--data-loader-script=loader.py", "--save-inputs=saved", "--save-outputs=results")
    check_use_of(cli, runs, "saved")
    assert "--save-outputs" in cli("run", "model.onnx", "--inputs", "results", status=2).stderr

    run(*command, "--input-shapes", "x:[6,4]", "ids:[6]", "--val-range=ids:[0,5]", "--save-inputs=random.json")
    assert "float32 6x4" in cli("run", "model.onnx", "--inputs", "random.json").stdout
