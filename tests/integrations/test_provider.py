"""The execution provider inside ONNX Runtime's own sessions, and the ways to switch a program over to it."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest

import propfan
from propfan import provider
from support import ROOT, assert_close, parse_model, random_array

CPU = "CPUExecutionProvider"
DATA = ROOT / "tests/data"
ML = {"": 21, "ai.onnx.ml": 1}
PRODUCT = parse_model("g (float[N, 64] x) => (float[N, 64] y) { y = MatMul(x, w) }", {"w": random_array(64, 64)})
LOOKUP = parse_model("g (int64[N] x) => (float[N] y) { y = Gather(table, x) }", {"table": random_array(4)})

on_devices = pytest.mark.parametrize("device", ["cpu", "cuda"])


@pytest.fixture(autouse=True)
def registered():
    provider.register()
    yield
    provider.disable()


def recording():
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    return options


def source_of(model):
    return model.SerializeToString() if isinstance(model, onnx.ModelProto) else model


def open_session(model, device="cpu", **options):
    name = provider.CPU_NAME if device == "cpu" else provider.NAME
    return onnxruntime.InferenceSession(source_of(model), recording(), [(name, options), CPU], enable_fallback=False)


def assignment(session):
    """The number of Propfan's engines, and the operators that are left to ONNX Runtime."""
    parts = session.get_provider_graph_assignment_info()
    left = [node.op_type for part in parts if part.ep_name == CPU for node in part.get_nodes()]
    return sum(part.ep_name != CPU for part in parts), sorted(left)


def compare(session, model, feed):
    provider.disable()
    expected = onnxruntime.InferenceSession(source_of(model), providers=[CPU]).run(None, feed)
    for got, wanted in zip(session.run(None, feed), expected, strict=True):
        if isinstance(wanted, np.ndarray) and wanted.dtype.kind == "f":
            assert_close(got, wanted, rtol=1e-3, atol=1e-4)
        else:
            np.testing.assert_equal(got, wanted)


@on_devices
@pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])
@pytest.mark.parametrize(("name", "sizes"), [("tiny_bert", ["1x32", "3x17"]), ("tiny_resnet", ["3", "1"])])
def test_a_real_model_is_one_engine(name, sizes, exporter, device, capfd):
    session = open_session(path := DATA / f"{name}.{exporter}.onnx", device)
    assert assignment(session) == (1, [])
    for size in sizes * 2:
        compare(session, path, dict(np.load(DATA / f"{name}.{size}.inputs.npz")))
    assert capfd.readouterr().err == ""


@on_devices
def test_an_operator_that_is_lacking_runs_in_onnxruntime(device):
    model = parse_model(
        """g (float[N, 8] x) => (float[N, 8] y, float[N, 8] a) {
            a = MatMul(x, w)  b = Relu(a)  c = ai.onnx.ml.Normalizer<norm = "L1">(b)  d = MatMul(c, w)  y = Add(d, a)
        }""",
        {"w": random_array(8, 8)},
        opset=ML,
    )
    session = open_session(model, device)
    assert assignment(session)[0] == 2 and "Normalizer" in assignment(session)[1]
    for rows in (3, 1, 5):
        compare(session, model, {"x": random_array(rows, 8)})


MODELS = {
    "size from data": ("g (float[N] x) => (int64[1, M] y) { a = Relu(x)  y = NonZero(a) }", 1, []),
    "sequence inside": (
        "g (float[N] x) => (float[M] y) { s = SequenceConstruct(x, x)  y = ConcatFromSequence<axis = 0>(s) }",
        *(1, []),
    ),
    "sequence as output": (
        "g (float[N] x) => (seq(float[N]) y) { a = Neg(x)  y = SequenceConstruct(a, x) }",
        *(1, ["SequenceConstruct"]),
    ),
    "strings as output": (
        "g (float[N] x) => (string[N] y) { a = Cast<to = 7>(x)  b = Abs(a)  y = Cast<to = 8>(b) }",
        *(1, ["Cast"]),
    ),
    "input as output": ("g (float[N] x) => (float[N] x, float[N] y, float[1] w) { y = Add(x, w) }", 1, []),
    "unknown rank": ("g (float[] x) => (float[] y) { a = Softmax(x)  y = Add(a, w) }", 1, []),
    "branches that capture": (
        """g (float[N] x) => (float[M] y) {
            a = Neg(x)  b = ai.onnx.ml.Binarizer(a)  first = Gather(x, zero)  positive = Greater(first, w)
            y = If(positive) <
                then_branch = t () => (float[N] p) { p = Mul(b, v) },
                else_branch = e () => (float[K] q) <float[2] own = {5, 6}> { q = Concat<axis = 0>(b, own) }>
        }""",
        *(2, ["Binarizer"]),
    ),
    "loop": (
        """g (float[N] x) => (float[N] y, float[K, N] all) {
            size = Size(x)
            y, all = Loop(size, , x) <body = b (int64 i, bool go, float[N] s) => (bool on, float[N] t, float[N] u) {
                on = Identity(go)  t = Add(s, x)  u = Mul(t, v) }>
        }""",
        *(1, []),
    ),
}


@on_devices
@pytest.mark.parametrize("name", MODELS)
def test_kinds_of_graphs(name, device):
    text, engines, left = MODELS[name]
    weights = {"w": np.float32([0]), "v": np.float32([3]), "zero": np.int64(0)}
    model = parse_model(text, {key: value for key, value in weights.items() if f" {key})" in text}, opset=ML)
    session = open_session(model, device)
    assert assignment(session) == (engines, left)
    for x in ([1, -2, 3], [-1, 2, 0, 4]):
        compare(session, model, {"x": np.float32(x)})


@on_devices
def test_an_initializer_that_is_an_input_can_be_fed(device):
    model = parse_model("g (float[2] x, float[2] w) => (float[2] y) { y = Mul(x, w) }", {"w": np.float32([2, 3])})
    session = open_session(model, device)
    compare(session, model, {"x": random_array(2)})
    compare(session, model, {"x": random_array(2), "w": np.float32([7, 8])})


@on_devices
def test_concurrent_runs_from_the_first_on(device):
    session = open_session(PRODUCT, device)
    weight = onnx.numpy_helper.to_array(PRODUCT.graph.initializer[0])
    inputs = [random_array(number % 7, 64, seed=number) for number in range(200)]
    with ThreadPoolExecutor(8) as pool:
        for x, (y,) in zip(inputs, pool.map(lambda x: session.run(None, {"x": x}), inputs), strict=True):
            assert_close(y, x @ weight, rtol=1e-3, atol=1e-4)


@on_devices
def test_a_bad_input_is_refused_and_the_session_goes_on(device):
    session = open_session(LOOKUP, device)
    with pytest.raises(Exception, match=r"INVALID_ARGUMENT.*Propfan: .*index"):
        session.run(None, {"x": np.int64([1, 9])})
    compare(session, LOOKUP, {"x": np.int64([1, 3])})


@on_devices
def test_io_binding_keeps_tensors_where_they_are(device):
    model = parse_model(
        "g (float[N] x) => (float[N] y) { a = CumSum<reverse = 1>(x, axis)  y = Neg(a) }", {"axis": np.int64(0)}
    )
    session, x = open_session(model, device), np.float32([1, 2, 3])
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_output("y", device)
    session.run_with_iobinding(binding)
    (y,) = binding.get_outputs()
    assert y.device_name() == device

    again = session.io_binding()
    again.bind_ortvalue_input("x", y)
    again.bind_ortvalue_output("y", y)  # over the input, as a decoder's cache is
    session.run_with_iobinding(again)
    np.testing.assert_array_equal(again.copy_outputs_to_cpu()[0], [14, 8, 3])


@pytest.mark.gpu
def test_pytorchs_tensors_and_stream():
    torch = pytest.importorskip("torch")
    stream = torch.cuda.Stream()
    session = open_session(PRODUCT, "cuda", user_compute_stream=stream.cuda_stream)
    x, y = torch.zeros(5, 64, device="cuda"), torch.zeros(5, 64, device="cuda")
    binding = session.io_binding()
    binding.bind_input("x", "cuda", 0, np.float32, x.shape, x.data_ptr())
    binding.bind_output("y", "cuda", 0, np.float32, y.shape, y.data_ptr())
    session.run_with_iobinding(binding)
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)
        x.fill_(1)
    session.run_with_iobinding(binding)
    weight = onnx.numpy_helper.to_array(PRODUCT.graph.initializer[0])
    assert_close(y.cpu().numpy(), np.ones((5, 64), np.float32) @ weight, rtol=1e-3, atol=1e-4)


def cached_engines(folder):
    files = [path.read_bytes() for path in folder.rglob("*") if path.is_file()]
    return sum(onnx.numpy_helper.to_array(PRODUCT.graph.initializer[0])[0].tobytes() in data for data in files)


@pytest.mark.parametrize(
    ("options", "is_built"),
    [
        ({}, False),
        ({"dims": "N=1:4:8,other=3"}, True),
        ({"opt_shapes": "x:4x64,other:1", "max_shapes": "x:8x64"}, True),
        ({f"trt_profile_{end}_shapes": "x:4x64,x:32x64" for end in ("min", "opt", "max")}, True),
    ],
)
def test_given_sizes_let_the_session_build_at_once(options, is_built, tmp_path):
    session = open_session(PRODUCT, cache_dir=tmp_path, **options)
    assert cached_engines(tmp_path) == is_built
    compare(session, PRODUCT, {"x": random_array(2, 64)})
    assert cached_engines(tmp_path) == 1


def test_weights_are_cached_only_where_that_is_asked_for(cache_dir, tmp_path):
    open_session(PRODUCT, dims="N=1")
    open_session(PRODUCT, dims="N=1", trt_engine_cache_path=tmp_path / "trt", trt_dla_enable=False)
    open_session(PRODUCT, dims="N=1", cache_dir=tmp_path / "off", cache=False)
    assert cached_engines(tmp_path) == 0
    open_session(PRODUCT, dims="N=1", trt_engine_cache_enable=True, trt_engine_cache_path=tmp_path / "trt")
    assert cached_engines(tmp_path / "trt") == 1


@on_devices
def test_precisions_give_what_an_engine_does(device, tmp_path):
    feed = {"x": random_array(16, 64)}
    propfan.write_calibration(table := tmp_path / "table", propfan.calibrate(PRODUCT, [feed]))
    trt_int8 = {"trt_int8_enable": 1, "trt_engine_cache_path": tmp_path, "trt_int8_calibration_table_name": "table"}
    cases = [
        ("fp16", None, {"precision": "fp16"}),
        ("fp16", None, {"trt_fp16_enable": True}),
        ("int8", table, {"precision": "int8", "calibration": table}),
        ("int8", table, trt_int8),
    ]
    for precision, ranges, options in cases:
        engine = propfan.build(PRODUCT, device=device, precision=precision, calibration=ranges, dims={"N": 16})
        assert_close(open_session(PRODUCT, device, **options).run(None, feed)[0], engine.run(feed)["y"], 1e-4, 1e-4)


def test_excluded_operators():
    assert assignment(open_session(LOOKUP, exclude="Gather,Add")) == (0, ["Gather"])


@pytest.mark.parametrize(
    ("options", "mentions"),
    [
        ({"precission": "fp16"}, "no option 'precission'; there are precision"),
        ({"precision": "fp17"}, "'precision'.*fp17"),
        ({"dims": "batch"}, "'dims'.*batch=1:8:64"),
        ({"dims": {"batch": (1, 2)}}, "min:opt:max"),
        ({"dims": {"batch": (8, 2, 1)}}, "min <= opt <= max"),
        ({"min_shapes": "x:1x64"}, "'opt_shapes' needs a shape for 'x'"),
        ({"threads": -1}, "whole number"),
        ({"trt_fp16_enable": "yes"}, "true or false"),
        ({"calibration": "missing.json"}, "missing.json"),
        ({"device": "tpu"}, "device: expected"),
        ({"device": "cuda:99"}, "cuda:99"),
    ],
)
def test_a_bad_option_is_refused_at_once(options, mentions):
    with pytest.raises(propfan.Error, match=mentions):
        provider.enable(**options)
    assert onnxruntime.InferenceSession(source_of(PRODUCT)).get_providers() == [CPU]


@on_devices
@pytest.mark.filterwarnings("error")
def test_enable_reaches_every_session(device):
    class Theirs(onnxruntime.InferenceSession):
        pass

    provider.enable(device, dims={"N": (1, 2, 4)})
    name = provider.CPU_NAME if device == "cpu" else provider.NAME
    shared = recording()
    on_gpu = [("TensorrtExecutionProvider", {"device_id": 0}), ("CUDAExecutionProvider", {"cudnn_conv_algo_search": 0})]
    for providers in (None, [CPU], on_gpu):
        session = Theirs(source_of(PRODUCT), shared, providers=providers)
        assert session.get_providers() == [name, CPU] and assignment(session) == (1, [])
    session.set_providers([CPU])
    assert session.get_providers() == [name, CPU]
    provider.disable()
    assert Theirs(source_of(PRODUCT), shared).get_providers() == [CPU]
    compare(session, PRODUCT, {"x": random_array(3, 64)})


def test_a_sessions_tensorrt_options_are_its_own():
    provider.enable("cpu")
    shared, excluding = recording(), [("TensorrtExecutionProvider", {"trt_op_types_to_exclude": "Gather"})]
    assert assignment(onnxruntime.InferenceSession(source_of(LOOKUP), shared, excluding)) == (0, ["Gather"])
    assert assignment(onnxruntime.InferenceSession(source_of(LOOKUP), shared)) == (1, [])


@pytest.mark.parametrize("name", ["saved.onnx", "saved.ort"])
def test_a_session_can_still_save_its_optimised_model(name, tmp_path):
    provider.enable("cpu")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / name)
    onnxruntime.InferenceSession(DATA / "tiny_resnet.dynamo.onnx", options)
    (logits,) = onnxruntime.InferenceSession(tmp_path / name).run(
        None, dict(np.load(DATA / "tiny_resnet.3.inputs.npz"))
    )
    assert_close(logits, np.load(DATA / "tiny_resnet.3.outputs.npz")["logits"], rtol=1e-3, atol=1e-4)


PROGRAM = """
import sys
from onnxruntime import InferenceSession
import beside
print(__name__, sys.argv[1:], InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"]).get_providers()[0])
sys.exit(7)
"""


def test_python_m_runs_a_program_as_it_is(tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/main.py").write_text(PROGRAM)
    (tmp_path / "app/beside.py").touch()
    onnx.save(PRODUCT, model := str(tmp_path / "model.onnx"))

    def start(*words, folder=tmp_path):
        return subprocess.run(
            [sys.executable, "-m", "propfan.provider", *words], cwd=folder, capture_output=True, text=True
        )

    script = start("--device=cpu", "--cache-dir=kept", "--dims=N=2", "app/main.py", model, "--precision=x")
    module = start("--device=cpu", "-m", "main", model, "--precision=x", folder=tmp_path / "app")
    for result in (script, module):
        assert (result.returncode, result.stderr) == (7, "")
        assert result.stdout == f"__main__ {[model, '--precision=x']} {provider.CPU_NAME}\n"
    assert cached_engines(tmp_path / "kept") == 1
    for words, mentions in [([], "SCRIPT"), (["missing.py"], "missing.py"), (["--cash=1", "app/main.py"], "'cash'")]:
        assert (result := start(*words)).returncode == 2 and mentions in result.stderr


@pytest.mark.slow
def test_weights_beyond_two_gigabytes(tmp_path):
    rows = 2**21 + 2**17
    model = parse_model("g (int64[N] x) => (float[N, 256] y) { y = Gather(table, x) }")
    table = model.graph.initializer.add(name="table", data_type=1, dims=[rows, 256], data_location=1)
    table.external_data.add(key="location", value="weights")
    with open(tmp_path / "weights", "wb") as file:
        file.seek((rows - 1) * 1024)
        file.write(last := random_array(256))
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    session = open_session(tmp_path / "model.onnx")
    assert assignment(session) == (1, [])
    np.testing.assert_array_equal(session.run(None, {"x": np.int64([0, rows - 1])})[0], [0 * last, last])
    os.remove(tmp_path / "weights")
