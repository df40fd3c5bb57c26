"""The commands, their options and their exit statuses."""

import json
import os
import resource
import subprocess

import numpy as np
import onnx
import pytest

import propfan
from support import BUILD, ROOT, assert_close, make_model, node, oracle, parse_model, random_array

WEIGHTS = random_array(4, 3, seed=1)
MODEL = parse_model(
    "g (float[batch, length, 4] x) => (float[batch, length, 3] y) { product = MatMul(x, w)  y = Tanh(product) }",
    {"w": WEIGHTS},
)
X = random_array(2, 5, 4, seed=2)
Y = np.tanh(X @ WEIGHTS)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(MODEL, "model.onnx")
    np.savez("in.npz", x=X)


def input_range(cli, *arguments):
    found = json.loads(cli("inspect", *arguments, "--json").stdout)["inputs"][0]["range"]
    return [found["min"], found["opt"], found["max"]]


def refusal(cli, *arguments, status=2):
    """The one error message of a command that must print no result and leave the folder as it was."""
    before = sorted(os.listdir())
    result = cli(*arguments, status=status)
    assert result.stdout == ""
    assert result.stderr.count("propfan: error: ") == 1
    assert sorted(os.listdir()) == before
    return result.stderr.partition("propfan: error: ")[2]


def test_build_then_run_the_engine(cli, device):
    built = cli("build", "model.onnx", "-o", "naïve name.bin", "--device", device)
    assert f"device: {device}" in built.stderr
    assert "naïve name.bin" in built.stdout
    ran = cli("run", "naïve name.bin", "--inputs", "in.npz", "--outputs", "out.npz", "--device", device)
    assert ran.stdout.split()[:3] == ["y", "float32", "2x5x3"]
    assert_close(dict(np.load("out.npz")), {"y": Y})


def test_a_portable_engine_is_tuned_later_and_inherits_no_device(cli):
    cli("build", "model.onnx", "-o", "engine", "--device", "none")
    cli("build", "engine", "-o", "engine", "--device", "cpu")
    assert "device: reference" in cli("run", "engine", env={"PROPFAN_DEVICE": "reference"}).stderr


def test_seeded_inputs_repeat_and_have_the_tuned_shape(cli):
    first, second = (cli("run", "model.onnx", "--shape", "x=3x7x4") for _ in range(2))
    assert first.stdout == second.stdout
    assert "3x7x3" in first.stdout
    assert "seeded" in first.stderr


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--shape", "x=1x2x4:3X4X4:5 x 6 x 4", "--dim", "batch=9"], [[1, 2, 4], [3, 4, 4], [5, 6, 4]]),
        (["--dim", "batch=2:3:9", "--dim", "length=7", "--max-batch-size", "16"], [[2, 7, 4], [3, 7, 4], [9, 7, 4]]),
        (["--samples", "samples"], [[1, 3, 4], [2, 5, 4], [4, 9, 4]]),
        (["--samples", "samples", "--max-batch-size", "16"], [[1, 3, 4], [16, 5, 4], [16, 9, 4]]),
        (["--samples", "samples", "--dim", "length=6"], [[1, 6, 4], [2, 6, 4], [4, 6, 4]]),
        (["--samples", "samples", "--shape", "x=7x7x4"], [[7, 7, 4]] * 3),
    ],
)
def test_the_order_of_shape_options(cli, options, expected):
    os.mkdir("samples")
    for index, shape in enumerate([(1, 9), (2, 5), (4, 3), (2, 5)]):
        np.savez(f"samples/{index}.npz", x=random_array(*shape, 4))
    cli("build", "model.onnx", "-o", "engine", *options)
    assert input_range(cli, "engine") == expected


def test_strict_shapes_refuse_what_otherwise_runs(cli):
    cli("build", "model.onnx", "-o", "engine", "--shape", "x=1x5x4")
    cli("run", "engine", "--inputs", "in.npz")
    assert "2x5x4" in refusal(cli, "run", "engine", "--inputs", "in.npz", "--strict-shapes")
    # With no option, the given inputs set the range.
    cli("run", "model.onnx", "--inputs", "in.npz", "--strict-shapes")


def test_names_may_hold_any_character(cli):
    name = "a=b: c/é,"
    onnx.save(make_model([node("Neg", [name], ["y/0"])], {name: (np.float32, ["n"])}, ["y/0"]), "odd.onnx")
    np.save("x.npy", np.float32([1, 2]))
    cli("run", "odd.onnx", "--shape", f"{name}=1:2:3", "--input", f"{name}=x.npy", "--outputs", "out.npz")
    assert_close(dict(np.load("out.npz")), {"y/0": np.float32([-1, -2])})


def test_half_inputs_and_outputs(cli):
    np.savez("half.npz", x=X.astype(np.float16))
    options = ["--precision", "fp16", "--io", "x=float16", "--io", "y=fp16"]
    assert "converted" not in cli("run", "model.onnx", *options, "--inputs", "half.npz", "--outputs", "y.npy").stderr
    assert_close(np.load("y.npy"), Y.astype(np.float16), atol=1e-2)


@pytest.mark.parametrize("size", ["512M", "512MiB", "1g", "1.5 GB", "4096b", "0"])
def test_spellings_of_a_size(cli, size):
    assert "Built" in cli("build", "model.onnx", "-o", "engine", "--workspace", size).stdout


def test_bench(cli, device):
    report = json.loads(
        cli("bench", "model.onnx", "--inputs", "in.npz", "--json", "--runs", 7, "--device", device).stdout
    )
    latency = report["latency_ms"]
    assert 0 < latency["min"] <= latency["median"] <= latency["p90"] <= latency["p99"] <= latency["max"]
    assert report["throughput"] == pytest.approx(1000 / latency["mean"])
    assert (report["runs"], report["inputs"]) == (7, {"x": [2, 5, 4]})
    assert "median" in cli("bench", "model.onnx", "--runs", 1, "--device", device).stdout


def test_inspect(cli):
    assert "batch x length x 4" in cli("inspect", "model.onnx").stdout
    assert "MatMul" in cli("inspect", "model.onnx", "--layers", "--device", "cpu").stdout
    report = json.loads(cli("inspect", "model.onnx", "--layers", "--json", "--device", "cpu").stdout)
    [x], [y] = report["inputs"], report["outputs"]
    assert (x["name"], x["type"], x["shape"], x["dim_names"]) == ("x", "float32", [-1, -1, 4], ["batch", "length", ""])
    assert (y["name"], y["shape"]) == ("y", [-1, -1, 3])
    assert "MatMul" in [layer["kind"] for layer in report["layers"]]


def test_inspect_gives_the_scratch_size_of_an_engine(cli, device):
    cli("build", ROOT / "tests/data/tiny_resnet.dynamo.onnx", "-o", "engine", "--device", device, "--max-batch-size", 3)
    report = json.loads(cli("inspect", "engine", "--json", env={"PROPFAN_DEVICE": device}).stdout)
    assert report["scratch_bytes"] == propfan.load("engine", device=device).scratch_bytes({"image": (3, 3, 32, 32)}) > 0
    without_a_device = json.loads(cli("inspect", "engine", "--json", env={"PROPFAN_DEVICE": "cuda:99"}).stdout)
    assert "scratch_bytes" not in without_a_device
    assert without_a_device["inputs"] == report["inputs"]


def test_inspect_shows_the_ports_of_a_model_that_cannot_be_built(cli):
    text = "g (float[N, 4] x) => (int64[N] boxes) { boxes = vendor.Decode(x) }"
    onnx.save(parse_model(text, opset={"": 21, "vendor": 1}), "lacking.onnx")
    result = cli("inspect", "lacking.onnx", status=1)
    assert " ".join(result.stdout.split()) == "input x float32 N x 4 output boxes int64 N"
    assert "Decode" in result.stderr
    assert json.loads(cli("inspect", "lacking.onnx", "--json", status=1).stdout)["inputs"][0]["shape"] == [-1, 4]


def test_inspect_for_triton(cli):
    model = make_model([node("Mul", ["x", 'a "b"'], "y")], {"x": (np.int64, ["n", 2]), 'a "b"': (np.int64, [])}, ["y"])
    onnx.save(model, "scaled.onnx")
    assert " ".join(cli("inspect", "scaled.onnx", "--triton").stdout.split()) == (
        'max_batch_size: 0 input { name: "x" data_type: TYPE_INT64 dims: [-1, 2] } '
        r'input { name: "a \042b\042" data_type: TYPE_INT64 dims: [1] } '
        'output { name: "y" data_type: TYPE_INT64 dims: [-1, 2] }'
    )


def test_profile(cli, device, tmp_path):
    # On a GPU a smaller product is element-wise work.
    graph = "g (float[batch, length, 4] x) => (float[batch, length, 24] y) { y = MatMul(x, w) }"
    onnx.save(parse_model(graph, {"w": random_array(4, 24)}), "model.onnx")
    arguments = ["profile", "model.onnx", "--inputs", "in.npz", "--device", device]
    report = json.loads(cli(*arguments, "--json", "--trace", "trace.json").stdout)
    assert "MatMul" in [layer["kind"] for layer in report["layers"]]
    assert report["total_ms"] == pytest.approx(sum(layer["ms"] for layer in report["layers"]))
    last = json.loads((tmp_path / "trace.json").read_text())["traceEvents"][-1]
    assert last["ts"] + last["dur"] == pytest.approx(report["total_ms"] * 1000)
    assert report["host_ms"] == pytest.approx(max(report["run_ms"] - report["total_ms"], 0))
    assert report["plan_ms"] > 0
    table = cli(*arguments).stdout
    assert "all layers" in table and "host, once for each new shape" in table


def test_profile_names_the_layers_that_are_furthest_from_their_limits(cli):
    graph = """g (float[64, 256] x, int64[5] i) => (float[64, 512] y, float[5, 256] rows) {
      y = MatMul(x, w)  rows = Gather(table, i)
    }"""
    onnx.save(parse_model(graph, {"w": random_array(256, 512), "table": random_array(1000, 256)}), "two.onnx")
    report = json.loads(cli("profile", "two.onnx", "--device", "cpu", "--top", "5", "--json").stdout)
    work = sorted((layer["operations"], layer["bytes"]) for layer in report["layers"])
    assert work == [(0, 2 * 5 * 256 * 4 + 5 * 8), (2 * 64 * 256 * 512, 4 * (64 * 256 + 256 * 512 + 64 * 512))]
    losses = [report["layers"][entry["layer"]]["ms"] - entry["limit_ms"] for entry in report["top"]]
    assert len(losses) == 2 and losses[0] >= losses[1]
    assert all(entry["limit_ms"] > 0 for entry in report["top"])
    header, row, blank, *_ = cli("profile", "two.onnx", "--device", "cpu", "--top", "1").stdout.splitlines()
    assert "% of limit" in header and ("memory" in row or "arithmetic" in row) and not blank


def test_cache(cli, cache_dir):
    assert cli("cache", "list").stdout == f"{cache_dir}: 0 entries, 0 bytes\n"
    # A convolution like this has several tactics, so the choice is cached.
    image, weights = random_array(1, 64, 32, 32), random_array(64, 64, 3, 3)
    onnx.save(make_model([node("Conv", "x w", "y")], {"x": image}, ["y"], {"w": weights}), "conv.onnx")
    build = ["build", "conv.onnx", "-o", "engine"]
    cli(*build, "--no-cache")
    assert " 0 entries" in cli("cache", "list").stdout
    cli(*build)
    filled = cli("cache", "list").stdout
    assert " 0 entries" not in filled
    assert cli("cache", "prune", "1G").stdout == filled
    assert "prune SIZE" in refusal(cli, "cache", "prune")
    assert " 0 entries" in cli("cache", "clear").stdout


def test_devices_help_and_version(cli):
    assert cli("devices").stdout.startswith("cpu")
    assert "--max-batch-size" in cli("build", "--help").stdout
    assert cli("--version").stdout.startswith("propfan 0.")
    assert "verify" in cli(status=2).stderr


def test_verify_against_stored_outputs(cli):
    np.savez("both.npz", x=X, y=Y)
    assert "PASSED: 1 of 1" in cli("verify", "model.onnx", "both.npz").stdout
    wrong = Y.copy()
    wrong[1, 2, 0] += 0.01
    np.savez("wrong.npz", y=wrong)
    arguments = ["verify", "model.onnx", "--inputs", "in.npz", "--outputs", "wrong.npz"]
    assert "1 of 30 elements differ; at [1, 2, 0]" in cli(*arguments, status=1).stdout
    cli(*arguments, "--atol", 0.02)


@pytest.mark.parametrize(
    ("actual", "expected", "status"),
    [
        (np.float32([1, np.nan, np.inf]), np.float32([1, np.nan, np.inf]), 0),
        (np.float32([1, np.nan]), np.float32([1, 2]), 1),
        (np.float32([1, 2]), np.float32([1, np.inf]), 1),
        (np.float32([-np.inf]), np.float32([np.inf]), 1),
        (np.float32([1, 2, -3e38]), np.float32([1, 2.1, -3e38]), 1),
        (np.float32([1, 2]), np.float32([[1, 2]]), 1),
        (np.int64([2**60]), np.int64([2**60 + 1]), 1),
        (np.int64([1]), np.float32([1]), 1),
        (np.float32([]), np.float32([]), 0),
    ],
)
def test_what_verify_takes_for_a_match(cli, actual, expected, status):
    onnx.save(make_model([node("Identity", "x", "y")], {"x": actual}, ["y"]), "same.onnx")
    np.savez("data.npz", x=actual, y=expected)
    assert ("FAILED" in cli("verify", "same.onnx", "data.npz", status=status).stdout) == bool(status)


def test_verify_against_fp32(cli):
    arguments = ["verify", "model.onnx", "--precision", "fp16", "--device", "reference"]
    assert "FP32" in cli(*arguments).stderr
    cli(*arguments, "--rtol", 1e-6, status=1)


def test_verify_against_onnxruntime(cli):
    np.savez("stale.npz", x=X, y=Y + 1)
    arguments = ["verify", "model.onnx", "in.npz", "stale.npz", "--reference", "onnxruntime"]
    assert "PASSED: 2 of 2" in cli(*arguments).stdout
    cli(*arguments, "--precision", "fp16", "--device", "reference", "--rtol", 1e-6, status=1)
    assert "propfan[onnxruntime]" in cli(*arguments, status=2, env={"PROPFAN_PYTHON": "missing"}).stderr
    assert "expected onnxruntime" in refusal(cli, *arguments[:-1], "tensorflow")
    onnx.save(parse_model("g (bfloat16[2] x) => (bfloat16[2] y) { y = Erf(x) }"), "narrow.onnx")
    assert "ONNX Runtime cannot be the reference" in refusal(cli, "verify", "narrow.onnx", *arguments[-2:])


def test_verify_judges_8_bits_by_whole_outputs(cli):
    text = "g (float[64, 64] x) => (float[64, 64] y) { y = MatMul(x, w) }"
    onnx.save(parse_model(text, {"w": (w := random_array(64, 64, seed=1))}), "wide.onnx")
    np.savez("good.npz", x=(x := random_array(64, 64)), y=(y := x @ w + 3 * np.eye(64, dtype=np.float32)))
    np.savez("scaled.npz", x=x, y=2 * y)
    np.savez("nan.npz", x=x, y=np.where(np.eye(64), np.nan, y))
    cli("export", "wide.onnx", "--precision", "int8", "--samples", "good.npz", "-o", "qdq.onnx")
    for model in (["wide.onnx", "--precision", "int8", "--samples", "good.npz"], ["qdq.onnx"]):
        assert "(relative L2 error up to 0.25)" in cli("verify", "--device", "cpu", *model, "good.npz").stdout
    for words, status in [
        (["good.npz", "--rtol", 0.1], 1),
        (["good.npz", "--max-l2", 0.01], 1),
        (["good.npz", "--min-cosine", 0.9999], 1),
        (["scaled.npz"], 1),
        (["scaled.npz", "--min-cosine", 0.9], 0),
        (["nan.npz", "--min-cosine", 0.9], 1),
        (["good.npz", "--min-cosine", 2], 2),
    ]:
        cli("verify", "qdq.onnx", "--device", "cpu", *words, status=status)


def test_verify_takes_the_folder_of_an_onnx_test(cli):
    for index in range(2):
        os.makedirs(folder := f"case/test_data_set_{index}")
        x = random_array(index + 1, 3, 4)
        onnx.save_tensor(onnx.numpy_helper.from_array(x), f"{folder}/input_0.pb")
        onnx.save_tensor(onnx.numpy_helper.from_array(oracle(MODEL, {"x": x})["y"]), f"{folder}/output_0.pb")
    assert "PASSED: 2 of 2" in cli("verify", "model.onnx", "case").stdout


@pytest.mark.parametrize(
    "command", [["build", "-o", "engine"], ["run", "--outputs", "out"], ["verify"], ["bench"], ["inspect"]]
)
def test_bad_models(cli, command, tmp_path):
    assert "'missing.onnx': No such file" in refusal(cli, *command, "missing.onnx")
    (tmp_path / "notes.onnx").write_text("These are not the weights.\n")
    assert "ONNX" in refusal(cli, *command, "notes.onnx")
    ports = (np.float32, [2])
    onnx.save(make_model([node("Frobnicate", "x", "y", name="culprit")], {"x": ports}, {"y": ports}), "new.onnx")
    # `inspect` still prints the ports.
    message = (
        cli(*command, "new.onnx", status=1).stderr
        if command == ["inspect"]
        else refusal(cli, *command, "new.onnx", status=1)
    )
    assert "Frobnicate" in message
    assert "culprit" in message


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"image": X}, "no input 'image'; its inputs are 'x'"),
        ({}, "input 'x' (float32 batch x length x 4) is missing"),
        ({"x": X[0]}, "expected rank 3 (batch x length x 4), got rank 2 (5x4); the batch axis"),
        ({"x": X[None]}, "got rank 4 (1x2x5x4)\n"),
        ({"x": X[..., :3]}, "expected shape batch x length x 4, got 2x5x3"),
        ({"x": X.astype(np.uint8)}, "expected float32, got uint8"),
    ],
)
@pytest.mark.parametrize("model", ["model.onnx", "engine"])
def test_bad_inputs(cli, model, arrays, message):
    cli("build", "model.onnx", "-o", "engine")
    np.savez("bad.npz", **arrays)
    assert message in refusal(cli, "run", model, "--inputs", "bad.npz", "--outputs", "out.npz")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--shape", "z=1x2x4"], "'x'"),
        (["--dim", "width=3"], "length"),
        (["--shape", "1x2x4"], "NAME=SHAPE"),
        (["--shape", "x=1x2x4:2x2x4"], "got 2 values"),
        (["--shape", "x=1xtwox4"], "--shape x=1xtwox4"),
        (["--dim", "batch=1x2"], "such as 1:8:64"),
        (["--dim", "batch=1", "--dim", "batch=2"], "twice"),
        (["--precision", "fp17"], "fp16"),
        (["--device", "tpu"], "cuda"),
        (["--device", ""], "empty"),
        (["--device", "cuda:99"], "cuda"),
        (["--threads", "-1"], "--threads"),
        (["--workspace", "512"], "with a unit"),
        (["--workspace", "-1M"], "with a unit"),
        (["--workspace", "1e30G"], "with a unit"),
        (["--samples", "nowhere"], "nowhere"),
        (["--input", "z=in.npz"], "its inputs are 'x'"),
        (["--fp16"], "--fp16"),
        (["--outputs", "nowhere/out.npz"], "cannot write 'nowhere/out.npz'"),
        (["--inputs", "in.npz", "--outputs", "./in.npz"], "would replace"),
    ],
)
def test_bad_options(cli, options, message):
    assert message in refusal(cli, "run", "model.onnx", *options)


def test_an_engine_refuses_build_options(cli):
    cli("build", "model.onnx", "-o", "engine")
    assert "--precision cannot apply" in refusal(cli, "run", "engine", "--precision", "fp16")


def test_build_does_not_replace_its_model(cli):
    assert "would replace" in refusal(cli, "build", "model.onnx", "-o", "./model.onnx")
    assert onnx.load("model.onnx") == MODEL


@pytest.mark.parametrize(
    "arguments", [["build", "-o", "old.npz"], ["run", "--outputs", "old.npz"], ["run", "--outputs", "new"]]
)
def test_a_failed_write_leaves_everything_as_it_was(tmp_path, arguments):
    (tmp_path / "old.npz").write_text("old")
    before = sorted(os.listdir())
    result = subprocess.run(
        [BUILD / "bin/propfan", *arguments, "model.onnx"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)),
        capture_output=True,
        text=True,
    )
    assert (result.returncode, "cannot write" in result.stderr) == (2, True)
    assert sorted(os.listdir()) == before
    assert (tmp_path / "old.npz").read_text() == "old"


def test_a_closed_pipe_is_an_error_and_not_a_signal():
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([BUILD / "bin/propfan", "run", "model.onnx"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, b"cannot write" in result.stderr) == (2, True)
