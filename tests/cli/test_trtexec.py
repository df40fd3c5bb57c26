"""`propfan trtexec`: TensorRT's flags, and the lines and files that scripts read."""

import json
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

import propfan
from support import BUILD, assert_close, make_model, node, node_model, parse_model, random_array, relative_error

WEIGHTS = random_array(16, 8, seed=1)
MODEL = make_model(
    [node("MatMul", ["in:0", "w"], "product", name="dense"), node("Mul", "product in_gain", "y", name="scale")],
    {"in:0": (np.float32, ["n", 16]), "in_gain": (np.float32, ["n", 1])},
    ["y"],
    {"w": WEIGHTS},
)
X, GAIN = random_array(3, 16, seed=2), random_array(3, 1, seed=3)
Y = X @ WEIGHTS * GAIN
LOAD = ["--shapes='in:0':3x16,in_gain:3x1", "--loadInputs='in:0':x:1.bin,in_gain:gain.bin"]
NUMBER = r"([0-9.e+-]+)"


@pytest.fixture
def trtexec(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(MODEL, "model.onnx")
    X.tofile("x:1.bin")
    GAIN.tofile("gain.bin")

    def run(*flags, model="--onnx=model.onnx", pace=("--warmUp=0", "--duration=0"), status=0):
        result = cli("trtexec", model, *pace, *flags, status=status)
        assert result.stdout.splitlines()[-1].startswith("&&&& FAILED" if status else "&&&& PASSED")
        return result

    return run


@pytest.fixture
def built(trtexec):
    def build(*flags):
        assert "Throughput" not in trtexec("--saveEngine=engine", "--skipInference", *flags).stdout
        return propfan.load("engine", device="none")

    return build


def read(path):
    return json.loads(Path(path).read_text())


def exported_output():
    (output,) = read("out.json")
    assert output["name"] == "y"
    return np.array(output["values"], np.float32).reshape([int(size) for size in output["dimensions"].split("x")])


def test_the_summary_agrees_with_the_exported_times(trtexec, device):
    flags = ["--iterations=40", "--infStreams=2", "--includeDataTransfers", "--exportTimes=times.json"]
    output = trtexec(f"--device={device}", *flags).stdout
    assert re.search(rf"(?m)^\[\d\d/\d\d/\d{{4}}-\d\d:\d\d:\d\d\] \[I\] Engine built in {NUMBER} sec\.$", output)
    times = read("times.json")
    assert len(times) == 80
    parts = ("Enq", "H2d", "Compute", "D2h")
    keys = [f"{end}{part}Ms" for part in parts for end in ("start", "end")] + [
        "h2dMs",
        "computeMs",
        "d2hMs",
        "latencyMs",
    ]
    for run in times:
        assert list(run) == keys
        assert run["computeMs"] == pytest.approx(run["endComputeMs"] - run["startComputeMs"], rel=1e-4, abs=1e-5)
        assert run["latencyMs"] == pytest.approx(run["h2dMs"] + run["computeMs"] + run["d2hMs"], rel=1e-4)
        assert (run["h2dMs"] > 0) == (run["d2hMs"] > 0) == (device == "cuda")
    names = ["min", "max", "mean", "median", r"percentile\(90%\)", r"percentile\(95%\)", r"percentile\(99%\)"]
    for label, key in [("Latency", "latencyMs"), ("GPU Compute Time", "computeMs")]:
        line = re.search(rf"\[I\] {label}: " + ", ".join(f"{name} = {NUMBER} ms" for name in names), output)
        values = np.sort([run[key] for run in times])
        expected = [values[0], values[-1], values.mean(), np.median(values), values[71], values[75], values[79]]
        assert list(map(float, line.groups())) == pytest.approx(expected, rel=1e-4)
    seconds = (max(run["endD2hMs"] for run in times) - times[0]["startH2dMs"]) / 1000
    assert float(re.search(f"Throughput: {NUMBER} qps", output)[1]) == pytest.approx(80 / seconds, rel=1e-3)


def test_the_duration_and_the_warm_up_are_minimums(trtexec):
    output = trtexec("--exportTimes=times.json", "--percentile=50", pace=["--warmUp=20", "--duration=0.02"]).stdout
    times = read("times.json")
    assert times[0]["startEnqMs"] >= 20
    assert len(times) >= 10
    assert len(times) == int(re.search(r"Timing trace has (\d+) queries", output)[1])
    assert "percentile(50%)" in output and "percentile(90%)" not in output


def test_a_saved_engine_runs_raw_inputs(trtexec, device):
    trtexec("--saveEngine=engine", "--buildOnly", "--noTF32", f"--device={device}")
    result = trtexec(
        *LOAD, "--exportOutput=out.json", "--dumpOutput", f"--device={device}", model="--loadEngine=engine"
    )
    assert_close(exported_output(), Y)
    dumped = result.stdout.partition("[I] y: (3x8)\n")[2].splitlines()[0].split()[2:]
    assert_close(np.array(dumped, np.float32), Y.ravel())


def test_exported_outputs_lose_nothing(trtexec):
    values = {
        "f": np.array([np.nan, -np.inf, 1 / 3], np.float32),
        "i": np.array([2**62 + 1]),
        'a "b"': np.array([True]),
    }
    nodes = [node("Identity", [f"c{i}"], [name]) for i, name in enumerate(values)]
    onnx.save(make_model(nodes, {}, list(values), {f"c{i}": v for i, v in enumerate(values.values())}), "model.onnx")
    trtexec("--exportOutput=out.json")
    for output, (name, expected) in zip(read("out.json"), values.items(), strict=True):
        assert output["name"] == name
        np.testing.assert_array_equal(np.array(output["values"], expected.dtype), expected)


def test_the_profile_and_the_layers(trtexec):
    exports = ["--exportProfile=profile.json", "--exportLayerInfo=layers.json", "--dumpProfile", "--dumpLayerInfo"]
    output = trtexec("--iterations=5", *exports).stdout
    count, *layers = read("profile.json")
    assert count == {"count": 5}
    assert [layer["name"] for layer in layers] == read("layers.json")["Layers"]
    assert {name for layer in layers for name in layer["name"].split(" + ")} >= {"dense", "scale"}
    assert sum(layer["percentage"] for layer in layers) == pytest.approx(100)
    for layer in layers:
        assert list(layer) == ["name", "timeMs", "averageMs", "medianMs", "percentage"]
        assert layer["timeMs"] == pytest.approx(5 * layer["averageMs"])
        assert f"[I] {layer['name']}\n" in output
        assert f"{layer['percentage']:.1f}   {layer['name']}\n" in output
    trtexec("--exportLayerInfo=layers.json", "--profilingVerbosity=detailed")
    assert "MatMul" in [layer["LayerType"] for layer in read("layers.json")["Layers"]]


@pytest.mark.parametrize(
    ("flags", "rows"),
    [
        (["--minShapes=in:0:1x16", "--optShapes=in:0:4x16", "--maxShapes=in:0:9x16"], [(1, 4, 9)]),
        (["--minShapes=in:0:2x16", "--maxShapes=in:0:9x16"], [(2, 9, 9)]),
        (["--minShapes=in:0:2x16"], [(2, 2, 2)]),
        (["--optShapes=in*:5x16,in_gain:5x1", "--shapes=*:2x1,'in:0':2x16"], [(5, 5, 5)]),
        (["--shapes=in:0:6x16"], [(6, 6, 6)]),
        (["--profile=1", "--optShapes=*0:7x16", "--profile=0", "--optShapes=*0:2x16"], [(2, 2, 2), (7, 7, 7)]),
    ],
)
def test_shapes(built, flags, rows):
    assert [tuple(shape[0] for shape in profile["in:0"]) for profile in built(*flags).info.profiles] == rows


def test_the_shapes_to_run_complete_a_profile(built):
    onnx.save(node_model("Concat", {"a": (np.float32, ["n"]), "b": (np.float32, ["m"])}, axis=0), "model.onnx")
    (profile,) = built("--minShapes=a:1", "--maxShapes=a:9", "--shapes=a:2,b:5").info.profiles
    assert {name: [size for (size,) in sizes] for name, sizes in profile.items()} == {"a": [1, 9, 9], "b": [5, 5, 5]}


def test_an_input_with_no_shape_follows_the_others(built, trtexec):
    built("--optShapes=in:0:4x16")
    assert "Input in_gain: float32 6x1" in trtexec("--shapes=in:0:6x16", model="--loadEngine=engine").stdout


def test_the_chosen_profile_is_run(trtexec):
    profiles = ["--profile=0", "--optShapes=*0:2x16", "--profile=1", "--optShapes=*0:7x16"]
    trtexec(*profiles, "--useProfile=1", "--exportOutput=out.json")
    assert exported_output().shape == (7, 8)


def test_the_shapes_of_an_input_that_holds_sizes_are_its_values(trtexec):
    onnx.save(node_model("Reshape", {"x": (np.float32, [12]), "sizes": (np.int64, [2])}), "model.onnx")
    trtexec("--shapes=sizes:3x4", "--exportOutput=out.json")
    assert exported_output().shape == (3, 4)


@pytest.mark.parametrize(
    ("flags", "precision"),
    [
        ([], "tf32"),
        (["--noTF32"], "model"),
        (["--fp16"], "fp16"),
        (["--bf16"], "bf16"),
        (["--fp16", "--int8", "--calib=ranges.json"], "int8"),
        (["--best", "--calib=ranges.json"], "int8"),
        (["--fp8", "--calib=ranges.json"], "fp8"),
        (["--stronglyTyped", "--fp16", "--noTF32"], "model"),
    ],
)
def test_precisions(built, flags, precision):
    propfan.write_calibration("ranges.json", propfan.calibrate(MODEL, [{"in:0": X, "in_gain": GAIN}]))
    assert built(*flags).precision == precision


@pytest.mark.parametrize(
    "flags", [["--int8"], ["--best"], ["--fp8"], ["--int8", "--layerPrecisions=dense:int8", *LOAD]]
)
def test_made_up_scales_are_never_saved(trtexec, flags):
    assert "is fp16, not" in trtexec(*flags, "--saveEngine=engine").stderr
    engine = propfan.load("engine")
    assert engine.precision == "fp16"
    assert relative_error(engine.run({"in:0": X * 100, "in_gain": GAIN})["y"], Y * 100) < 2e-3


def test_a_final_cast_to_bytes_is_no_quantisation(trtexec):
    text = "g (float[2, 16] x) => (uint8[2, 8] y) { a = MatMul(x, w)  b = Abs(a)  y = Cast<to = 2>(b) }"
    onnx.save(parse_model(text, {"w": WEIGHTS}), "model.onnx")
    assert "good for timing only" in trtexec("--best").stderr


def test_layouts_with_no_type_and_raw_bindings(trtexec, device):
    text = "g (float[n, 3, 2, 2] x, float k) => (float[n, 3, 2, 2] y) { y = Mul(x, k) }"
    onnx.save(parse_model(text), "model.onnx")
    (x := random_array(2, 2, 2, 8)).tofile("x.bin")
    np.float32(3).tofile("k.bin")
    flags = ["--shapes=x:2x3x2x2,k:", "--loadInputs=x:x.bin,k:k.bin", "--dumpRawBindingsToFile", f"--device={device}"]
    trtexec("--inputIOFormats=hwc8", "--outputIOFormats=fp16:hwc16", "--saveEngine=engine", *flags)
    expected = np.pad(3 * x[..., :3], [(0, 0)] * 3 + [(0, 13)]).astype(np.float16)
    assert_close(np.fromfile("y.output.2.2.2.16.fp16.raw", np.float16), expected.ravel(), rtol=1e-3)
    assert Path("x.input.2.2.2.8.fp32.raw").read_bytes() == x.tobytes()
    assert_close(propfan.load("engine", device=device).run({"x": x, "k": np.float32(3)})["y"], expected, rtol=1e-3)
    assert "Input x: float32 1x3x2x2" in trtexec("--inputIOFormats=chw,chw").stdout


def test_the_batch_flags_of_old_scripts(trtexec):
    result = trtexec("--maxBatch=8", "--batch=5", "--saveEngine=engine", "--dumpRawBindingsToFile")
    assert "Input in:0: float32 5x16" in result.stdout and Path("in_0.input.5.16.fp32.raw").exists()
    assert propfan.load("engine").inputs[0].range == ((1, 16), (8, 16), (8, 16))


def test_the_last_precision_for_a_layer_counts(built):
    flags = ["--fp16", "--markDebug=product", "--runtimePlatform=SameAsBuild"]
    last, first = (
        built(*flags, f"--layerPrecisions=dense:{a},dense:{b}") for a, b in [("fp16", "fp32"), ("fp32", "fp16")]
    )
    assert last.weight_bytes == 2 * first.weight_bytes


def test_a_duration_without_end(trtexec):
    command = [BUILD / "bin/propfan", "trtexec", "--onnx=model.onnx", "--warmUp=0", "--duration=-1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert any("until it is stopped" in line for line in process.stdout)
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.3)
        finally:
            process.terminate()


def test_a_model_in_half_is_not_widened_for_tf32(built):
    inputs = {"x": (np.float16, [2, 16])}
    onnx.save(node_model("MatMul", inputs, constants={"w": WEIGHTS.astype(np.float16)}), "model.onnx")
    assert built().precision == "model"


def test_int8_takes_scales_from_the_cache_or_the_model_and_else_warns(trtexec, cli):
    ranges = propfan.calibrate(MODEL, [{"in:0": X, "in_gain": GAIN}])
    propfan.write_calibration("ranges.cache", ranges)
    cli("export", "model.onnx", "--precision", "int8", "--calibration-cache", "ranges.cache", "-o", "qdq.onnx")
    for model, flags, warns in [("model", ["--calib=ranges.cache"], False), ("qdq", [], False), ("model", [], True)]:
        result = trtexec("--int8", *flags, *LOAD, "--exportOutput=out.json", model=f"--onnx={model}.onnx")
        assert ("timing only" in result.stderr) == warns and "Precision: int8" in result.stdout
        assert 1e-3 < relative_error(exported_output(), Y) < 5e-2


def test_layer_precisions(trtexec):
    def product_type(*flags):
        trtexec(
            "--fp16", "--device=reference", "--profilingVerbosity=detailed", "--exportLayerInfo=layers.json", *flags
        )
        return next(layer["Precision"] for layer in read("layers.json")["Layers"] if layer["LayerType"] == "MatMul")

    assert product_type() == "float16"
    assert product_type("--layerPrecisions=*:fp16,dense:fp32", "--precisionConstraints=obey") == "float32"


def test_io_formats(built, trtexec):
    graph = "g (float[n, 3, 4, 5] x, int64[n] ids) => (float[n, 3, 4, 5] y) { y = Gather(x, ids) }"
    onnx.save(parse_model(graph), "model.onnx")
    engine = built("--inputIOFormats=fp16:chw", "--outputIOFormats=fp16:chw16+chw")
    assert [port.dtype for port in (*engine.inputs, *engine.outputs)] == [np.float16, np.int64, np.float16]
    formats = "--inputIOFormats=fp32:hwc,int32:chw"
    assert [(port.dtype, port.shape) for port in built(formats).inputs] == [
        (np.float32, ("n", 4, 5, 3)),
        (np.int32, ("n",)),
    ]
    assert "Input x: float32 2x4x5x3" in trtexec(formats, "--shapes=x:2x3x4x5").stdout


def test_blocks_of_int8_channels_with_no_cache(trtexec):
    graph = "g (float[n, 6, 2, 3] x, int64[n] ids) => (float[n, 6, 2, 3] y) { c = Conv(x, w)  y = Gather(c, ids) }"
    onnx.save(parse_model(graph, {"w": random_array(6, 6, 1, 1)}), "model.onnx")
    formats = ["--inputIOFormats=int8:chw4", "--outputIOFormats=fp16:chw16"]
    result = trtexec("--int8", *formats, "--shapes=x:5x6x2x3", "--exportOutput=out.json")
    assert "Input x: int8 5x2x2x3x4" in result.stdout and "Input ids: int64 5" in result.stdout
    assert "timing only" in result.stderr
    assert exported_output().shape == (5, 1, 2, 3, 16)


def test_a_model_that_takes_bytes_is_not_taken_for_quantised(trtexec):
    graph = (
        "g (uint8[1, 16] x) => (float[2, 8] y) { t = Concat<axis = 0>(x, x)  f = Cast<to = 1>(t)  y = MatMul(f, w) }"
    )
    onnx.save(parse_model(graph, {"w": WEIGHTS}), "model.onnx")
    assert "timing only" in trtexec("--int8").stderr


def test_an_int8_input_has_the_scale_of_the_cache(trtexec):
    propfan.write_calibration("ranges.cache", {"in:0": 127 / 32, "y": 50})
    codes = np.round(X * 32).astype(np.int8)
    codes.tofile("x:1.bin")
    trtexec("--int8", "--calib=ranges.cache", "--inputIOFormats=int8:chw,fp32:chw", *LOAD, "--exportOutput=out.json")
    assert relative_error(exported_output(), Y) < 5e-2


@pytest.mark.parametrize(
    ("flag", "size"),
    [
        ("--memPoolSize=workspace:2G", 2 << 30),
        ("--memPoolSize=dlaSRAM:1,workspace:1.5", 3 << 19),
        ("--workspace=7", 7 << 20),
    ],
)
def test_workspace(built, flag, size):
    assert built(flag).info.workspace_bytes == size


def test_each_flag_with_no_meaning_gets_one_line(trtexec):
    flags = ["--explicitBatch", "--useCudaGraph", "--noCudaGraph", "--useSpinWait", "--builderOptimizationLevel=5"]
    flags += ["--timingCacheFile=timing.cache", "--calib=unused.cache"]
    lines = trtexec(*flags, *LOAD, "--noDataTransfers", "--streams=1").stderr.splitlines()
    assert [re.match(r"propfan: notice: (\S+) has no effect", line)[1] for line in lines] == [
        flag.partition("=")[0] for flag in flags
    ]
    assert "propfan: log: " in trtexec("--verbose").stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--fp17"], "unknown option --fp17"),
        (["--fp16=0"], "takes no value"),
        (["--iterations", "5"], "expected --iterations=N"),
        (["--iterations=5", "--iterations=6"], "twice"),
        (["--infStreams=0"], "from 1 to"),
        (["--percentile=nan"], "from 0 to 100"),
        (["--shapes=3x16"], "NAME:VALUE"),
        (["--shapes=x:3x16"], "no input 'x'; its inputs are 'in:0', 'in_gain'"),
        (["--shapes=in:0:3x17"], "always 16"),
        (["--optShapes=in:0:3x16", "--optShapes=in:0:4x16"], "--profile=N"),
        (["--profile=1", "--optShapes=in:0:3x16"], "--profile=0 has no shapes"),
        (["--inputIOFormats=fp16:dla_hwc4"], "use one of chw, hwc"),
        (["--inputIOFormats=fp16"], "no layout fp16"),
        (["--loadInputs=in_gain:"], "NAME:VALUE"),
        (["--refitFromOnnx=other.onnx"], "not supported: give that file as --onnx"),
        (["--inputIOFormats=int8:chw"], "--calib"),
        (["--int8", "--inputIOFormats=int8:chw", "--saveEngine=engine"], "--calib"),
        (["--outputIOFormats=fp16:chw,fp16:chw"], "one for each"),
        (["--memPoolSize=heap:1M"], "no pool 'heap'"),
        (["--int8", "--calib=missing.cache"], "missing.cache"),
        (["--shapes=in:0:2x16", LOAD[1]], "holds float32 3x16"),
        (["--saveEngine=a", "--exportTimes=./a"], "two flags would write"),
        (["--saveEngine=model.onnx"], "would replace"),
        (["--saveEngine=engine", "--exportTimes=nowhere/times.json"], "nowhere"),
        (["--loadEngine=model.onnx"], "not a Propfan engine"),
        (["--device=tpu"], "is not a device"),
    ],
)
def test_bad_flags_fail_and_write_nothing(trtexec, flags, message):
    before = sorted(os.listdir())
    assert message in trtexec(*flags, status=2).stderr.partition("propfan: error: ")[2]
    assert sorted(os.listdir()) == before


@pytest.mark.parametrize("wrapper", [b"", b'\x12\0\0\0{"task": "detect"}'], ids=["plain", "ultralytics"])
def test_a_tensorrt_plan_is_recognised(trtexec, cli, wrapper):
    Path("model.plan").write_bytes(wrapper + b"ftrt" + bytes(range(200)))
    with pytest.raises(propfan.Error) as raised:
        propfan.load("model.plan")
    for message in [
        str(raised.value),
        cli("run", "model.plan", status=2).stderr,
        trtexec(model="--onnx=model.plan", status=2).stderr,
        trtexec(model="--loadEngine=model.plan", status=2).stderr,
    ]:
        assert re.search("'model.plan' is a TensorRT plan.* build an engine from the ONNX file", message)


def test_a_gpu_that_is_not_there_is_an_error(trtexec):
    assert re.search("no NVIDIA GPU|no cuda:99|CUDA", trtexec("--device=99", status=2).stderr)


def test_help(cli):
    assert "--optShapes=SHAPES" in cli("trtexec", "--help").stdout
    assert "trtexec" in cli("--help").stdout
