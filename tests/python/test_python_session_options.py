"""The parts of ONNX Runtime's SessionOptions that change a model, beside its own session."""

import os

import numpy as np
import onnx
import onnxruntime
import pytest

import propfan
from support import assert_close, parse_model, random_array

X, OLD, NEW, BIAS = random_array(4, 300, seed=1), *(random_array(300, seed=seed) for seed in (2, 3, 4))
NEW_VALUE = onnxruntime.OrtValue.ortvalue_from_numpy(NEW)
PORTS = "g (float[n, 300] x) => (float[n, 300] y)"
MODEL = parse_model(f"{PORTS} {{ p = Mul(x, w)  y = Add(p, b) }}", {"w": OLD, "b": BIAS})


@pytest.fixture
def options():
    return onnxruntime.SessionOptions()


def test_an_added_initializer_replaces_one_weight(options, tmp_path, device):
    options.add_initializer("w", NEW_VALUE)
    options.add_initializer("of another model", NEW_VALUE)
    copy = onnx.load_from_string(MODEL.SerializeToString())
    onnx.save(copy, tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    for source in (MODEL, tmp_path / "m.onnx"):
        assert_close(propfan.InferenceSession(source, options, device=device).run(None, {"x": X})[0], X * NEW + BIAS)
        assert_close(propfan.InferenceSession(source, device=device).run(None, {"x": X})[0], X * OLD + BIAS)


def test_it_reaches_constant_nodes_and_subgraphs(options):
    branch = f"t () => (float[n, 300] a) {{ w = Constant<value_floats = {OLD.tolist()}>()  a = Mul(x, w) }}"
    other = "e () => (float[n, 300] b) { b = Neg(x) }"
    body = f"y = If(c) <then_branch = {branch}, else_branch = {other}>"
    model = parse_model(f"g (float[n, 300] x, bool c) => (float[n, 300] y) {{ {body} }}").SerializeToString()
    options.add_initializer("w", NEW_VALUE)
    for kind in (onnxruntime.InferenceSession, propfan.InferenceSession):
        assert_close(kind(model, options).run(None, {"x": X, "c": np.array(True)})[0], X * NEW)


@pytest.mark.parametrize(("by", "key"), [("name", "n"), ("denotation", "DATA_BATCH")])
def test_an_overridden_dimension_is_fixed(options, by, key):
    model = parse_model("g (float[n, m] x) => (float[n, m] y) { y = Neg(x) }")
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    getattr(options, f"add_free_dimension_override_by_{by}")(key, 4)
    session = propfan.InferenceSession(model, options)
    assert session.get_inputs()[0].shape == session.get_outputs()[0].shape == [4, "m"]
    assert_close(session.run(None, {"x": X})[0], -X)
    with pytest.raises(propfan.Error, match="'x'"):
        session.run(None, {"x": X[:3]})


def test_external_initializers_are_refused(options):
    options.add_external_initializers(["w"], [NEW_VALUE])
    with pytest.raises(propfan.Error, match="cannot apply sess_options") as error:
        propfan.InferenceSession(MODEL, options)
    assert error.value.code == "unsupported"


@pytest.mark.parametrize(("by", "key"), [("name", "n"), ("denotation", "DATA_BATCH")])
def test_an_engine_file_refuses_an_overridden_dimension(options, tmp_path, by, key):
    propfan.build(MODEL, device="cpu").save(tmp_path / "m.engine")
    options.add_free_dimension_override_by_name("of another model", 4)
    assert propfan.InferenceSession(tmp_path / "m.engine", options).get_inputs()[0].shape == ["n", 300]
    getattr(options, f"add_free_dimension_override_by_{by}")(key, 4)
    with pytest.raises(propfan.Error, match=f"'{key}' cannot be fixed"):
        propfan.InferenceSession(tmp_path / "m.engine", options)


@pytest.fixture
def with_external_data(tmp_path):
    copy = onnx.load_from_string(MODEL.SerializeToString())
    onnx.save(copy, tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    return tmp_path / "m.onnx"


def test_external_data_in_memory_is_refused(options, with_external_data):
    data = NEW.tobytes() + BIAS.tobytes()
    options.add_external_initializers_from_files_in_memory(["m.data"], [data], [len(data)])
    assert_close(onnxruntime.InferenceSession(with_external_data, options).run(None, {"x": X})[0], X * NEW + BIAS)
    for source in (with_external_data, with_external_data.read_bytes()):
        with pytest.raises(propfan.Error, match="add_external_initializers_from_files_in_memory"):
            propfan.InferenceSession(source, options)


def test_the_folder_of_external_data_is_honoured(options, with_external_data, tmp_path, capfd):
    (tmp_path / "other").mkdir()
    (tmp_path / "other/m.data").write_bytes(NEW.tobytes() + BIAS.tobytes())
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(tmp_path / "other"))
    for kind in (onnxruntime.InferenceSession, propfan.InferenceSession):
        for source in (with_external_data, with_external_data.read_bytes()):
            assert_close(kind(source, options).run(None, {"x": X})[0], X * NEW + BIAS)
    assert "onnxruntime" not in capfd.readouterr().err


def test_other_options_write_nothing_and_leave_a_file_in_the_cache(options, tmp_path, monkeypatch, messages, capfd):
    monkeypatch.chdir(tmp_path)
    onnx.save(MODEL, "m.onnx")
    options.optimized_model_filepath, options.enable_profiling = "optimised.onnx", True
    for _ in range(2):
        assert propfan.InferenceSession("m.onnx", options).get_inputs()[0].shape == ["n", 300]
    assert os.listdir() == ["m.onnx"] and "the cache has this engine" in messages
    assert (options.optimized_model_filepath, options.enable_profiling) == ("optimised.onnx", True)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(("source", "code"), [("missing.onnx", "io"), (b"\x3a\x7fcut off", "invalid_model")])
def test_a_bad_model_gets_its_usual_error(options, source, code):
    with pytest.raises(propfan.Error) as error:
        propfan.InferenceSession(source, options)
    assert error.value.code == code
