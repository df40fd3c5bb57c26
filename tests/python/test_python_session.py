"""Propfan in the place of ONNX Runtime's session and of an onnx.backend."""

import pickle
import subprocess
import sys
import unittest
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest

import propfan
from propfan._metadata import ModelMetadata
from support import ROOT, assert_close, node, parse_model, random_array

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
MODEL = parse_model("g (float[N, 2] x, float[2] y) => (float[N, 2] sum, float[N, 2] a) { sum = Add(x, y)  a = Neg(x) }")


def described(session):
    return [
        [(port.name, port.type, port.shape) for port in side] for side in (session.get_inputs(), session.get_outputs())
    ]


@pytest.mark.parametrize(("name", "size"), [("tiny_bert", "3x17"), ("tiny_resnet", "3")])
def test_the_same_code_runs_on_both_sessions(name, size, device):
    path = ROOT / f"tests/data/{name}.dynamo.onnx"
    inputs = dict(np.load(ROOT / f"tests/data/{name}.{size}.inputs.npz"))
    ours, theirs = propfan.InferenceSession(path, device=device), onnxruntime.InferenceSession(path, providers=[CPU])
    assert described(ours) == described(theirs)
    for names in (None, [], [theirs.get_outputs()[-1].name] * 2):
        assert_close(ours.run(names, inputs), theirs.run(names, inputs), 1e-3, 1e-4)


@pytest.mark.parametrize(
    "declared",
    [
        *(f"{name}[N, ?, 2]" for name in ["double", "float16", "bfloat16", "bool", "string", "uint8", "float8e4m3fn"]),
        "int64",
        "float[]",
        "seq(float[N])",
        "optional(int32[])",
        "optional(seq(float[N]))",
    ],
)
def test_types_have_onnx_runtimes_names(declared):
    model = parse_model(f"g ({declared} x) => ({declared} y) {{ y = Identity(x) }}").SerializeToString()
    assert described(propfan.InferenceSession(model)) == described(onnxruntime.InferenceSession(model, providers=[CPU]))


def test_outputs_come_in_the_order_asked_for():
    x, y = random_array(3, 2), random_array(2)
    engine = propfan.build(MODEL, device="none").to_bytes()
    for session in (propfan.InferenceSession(MODEL), pickle.loads(pickle.dumps(propfan.InferenceSession(engine)))):
        assert_close(session.run(["a", "sum"], {"x": x, "y": y}), [-x, x + y])


def test_the_small_members_are_onnx_runtimes(tmp_path):
    model = onnx.ModelProto(producer_name="maker", domain="org.example", model_version=3, doc_string="Adds.")
    model.MergeFrom(MODEL)
    onnx.helper.set_model_props(model, {"names": "cat\ndög", "empty": ""})
    onnx.save(model, tmp_path / "model.onnx")

    def answers(session_class, source):
        session = session_class(source, providers=[CPU], enable_fallback=False)
        session.set_providers([CPU])
        meta = {name: getattr(session.get_modelmeta(), name) for name in vars(ModelMetadata())}
        (a,) = session.run({"a": 0}.keys(), {"x": random_array(3, 2, seed=1), "y": random_array(2)})
        return meta, session.get_provider_options(), a.tolist()

    for source in (tmp_path / "model.onnx", MODEL.SerializeToString()):
        assert answers(propfan.InferenceSession, source) == answers(onnxruntime.InferenceSession, source)
    with pytest.raises(propfan.Error, match="no metadata"):
        propfan.InferenceSession(propfan.build(MODEL).to_bytes()).get_modelmeta()


def test_set_providers_moves_the_engine(device):
    session = propfan.InferenceSession(MODEL, device=device)
    session.set_providers([CPU])
    assert session.engine.device == "cpu"
    assert_close(session.run(["a"], {"x": (x := random_array(3, 2)), "y": random_array(2)}), [-x])


def test_a_provider_that_is_missing_gives_a_warning_and_the_cpu():
    with pytest.warns(UserWarning, match="cannot serve") as caught:
        session = propfan.InferenceSession(MODEL, providers=["CoreMLExecutionProvider", (CUDA, {"device_id": 99})])
    assert (session.get_providers(), session.engine.device) == ([CPU], "cpu")
    assert "cuda:99" in str(caught[1].message)
    assert caught[0].filename == __file__


@pytest.mark.gpu
def test_providers_choose_the_gpu_and_the_precision():
    providers = ["TensorrtExecutionProvider", CPU]
    session = propfan.InferenceSession(MODEL, None, providers, [{"trt_fp16_enable": True}, {}])
    assert (session.get_providers(), session.engine.precision) == ([CUDA, CPU], "fp16")
    assert propfan.InferenceSession(MODEL, providers=[CPU, CUDA]).engine.device == "cpu"


@pytest.mark.parametrize(
    ("call", "mentions"),
    [
        (lambda: propfan.InferenceSession("missing.onnx"), "missing.onnx"),
        (lambda: propfan.InferenceSession(MODEL, providers=CPU), "providers"),
        (lambda: propfan.InferenceSession(MODEL, providers=[3]), "providers"),
        (lambda: propfan.InferenceSession(MODEL, providers=[CPU], provider_options=[{}, {}]), "provider_options"),
        (lambda: propfan.InferenceSession(propfan.build(MODEL).to_bytes(), precision="fp16"), "already built"),
        (lambda: propfan.InferenceSession(MODEL).run(["b"], {}), "'b'.*'sum'"),
        (lambda: propfan.InferenceSession(MODEL).run("sum", {}), "output_names"),
        (lambda: propfan.InferenceSession(MODEL).run(None, {"x": random_array(1, 2)}), "'y'"),
        (lambda: propfan.backend.run_model(MODEL, [1, 2, 3]), "2 inputs"),
        (lambda: propfan.backend.prepare(MODEL, "TPU"), "tpu"),
    ],
)
def test_a_wrong_argument_is_named(call, mentions):
    with pytest.raises(propfan.Error, match=mentions):
        call()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_backend_runs_models_and_nodes(device):
    x, y = random_array(3, 2), random_array(2)
    assert propfan.backend.supports_device(device.upper())
    for inputs in ([x, y], {"y": y, "x": x}):
        outputs = propfan.backend.run_model(MODEL, inputs, device.upper())
        assert_close([outputs[0], outputs["a"]], [x + y, -x])
    clip = node("Clip", ["x", "", "high"], "y")
    assert_close(propfan.backend.run_node(clip, [x, np.float32(0)], device.upper())[0], np.minimum(x, 0))
    old_clip = node("Clip", "x", "y", max=0.0)
    assert_close(propfan.backend.run_node(old_clip, x, device.upper(), opset_version=6)[0], np.minimum(x, 0))


def test_the_backend_says_what_it_cannot_run():
    unknown = parse_model("g (float[2] x) => (float[2] y) { y = vendor.Magic(x) }", opset={"": 21, "vendor": 1})
    assert [propfan.backend.is_compatible(model) for model in (MODEL, unknown)] == [True, False]
    assert not any(map(propfan.backend.supports_device, ["TPU", "CUDA:99"]))


@pytest.mark.slow
def test_onnx_own_runner_drives_the_backend():
    from onnx.backend.test import BackendTest

    with warnings.catch_warnings(action="ignore"):
        runner = BackendTest(propfan.backend, __name__)
    runner.include("^test_(add|conv|if|loop|lstm|optional|sequence|string|Conv2d|top_k).*_cpu$")
    runner.exclude("loop16_seq_none")  # the runner cannot compare a sequence that holds a scalar
    # The other classes download their models.
    classes = [case for name, case in runner.test_cases.items() if "Real" not in name]
    result = unittest.TestResult()
    unittest.TestSuite(map(unittest.defaultTestLoader.loadTestsFromTestCase, classes)).run(result)
    assert result.testsRun - len(result.skipped) > 60, onnx.__version__
    assert [(test.id(), text) for test, text in result.errors + result.failures] == []


def test_the_module_imports_no_optional_package():
    program = "import sys, propfan; propfan.ray; assert not {'onnx', 'ray', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
