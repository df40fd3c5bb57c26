"""Operators that are registered from Python or by a plugin."""

import ctypes
import itertools
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import propfan
from support import BUILD, ROOT, assert_close, check, make_model, node, random_array

_numbers = itertools.count()
MATRIX = (np.float32, ["N", "M"])


@pytest.fixture
def name():
    """Registration lasts for the process, so each test has an operator of its own."""
    return f"Operator{next(_numbers)}"


def model_of(name, domain="test", declared=MATRIX, **attributes):
    nodes = [
        node("Neg", "x", "a"),
        node(name, "a", "b", domain=domain, name="mine", **attributes),
        node("Neg", "b", "y"),
    ]
    return make_model(nodes, {"x": declared}, {"y": (np.float32, None)}, opset={"": 21, domain: 1})


def same_shape(inputs, _attributes):
    return inputs[:1]


@pytest.mark.parametrize("declared", [MATRIX, (np.float32, None)], ids=["dynamic", "unranked"])
@pytest.mark.parametrize("precision", ["model", "fp16"])
def test_sizes_that_follow_from_the_rule(name, declared, precision, device):
    def shapes(inputs, attributes):
        [(dtype, (rows, columns))] = inputs
        return [(dtype, (rows, None if columns is None else columns * attributes["times"]))]

    model = model_of(name, declared=declared, times=2)
    assert len(propfan.capability(model).problems) == 1
    propfan.register_operator("test", name, shapes=shapes, cpu=lambda xs, given: [np.tile(xs[0], given["times"])])
    assert propfan.capability(model).problems == []
    engine = propfan.load(propfan.build(model, device="none", precision=precision).to_bytes(), device=device)
    for x in (random_array(2, 3), random_array(1, 5), random_array(0, 2)):
        assert_close(engine.run({"x": x}), {"y": np.tile(x, 2)}, rtol=1e-3)


def test_attributes_and_absent_inputs_survive_an_engine_file(name):
    seen = {}

    def cpu(inputs, attributes):
        seen.update(attributes, absent=inputs[1])
        return [inputs[0], inputs[2].astype(np.int64)]

    propfan.register_operator("test", name, shapes=lambda xs, _: [xs[0], (np.int64, xs[2][1])], cpu=cpu)
    plain = {"i": 3, "f": 0.5, "s": "é", "ints": [1, 2], "floats": [0.25], "texts": ["a", "b"], "name_": "x"}
    table = np.arange(6, dtype=np.int16).reshape(2, 3)
    single = node(name, ["x", "", "x"], "y z", domain="test", table=numpy_helper.from_array(table), **plain)
    x = random_array(2, 2)
    expected = {"y": x, "z": x.astype(np.int64)}
    built = propfan.build(make_model([single], {"x": x}, expected, opset={"": 21, "test": 1}), device="none")
    assert_close(propfan.load(built.to_bytes(), device="reference").run({"x": x}), expected)
    assert_close(seen.pop("table"), table)
    assert seen == plain | {"absent": None}


def test_failure_names_the_node_and_leaves_the_engine_usable(name, device):
    def cpu(inputs, _attributes):
        if len(inputs[0]) == 2:
            raise ValueError("two rows")
        return [inputs[0][:1]]

    propfan.register_operator("test", name, shapes=same_shape, cpu=cpu)
    engine = propfan.build(model_of(name), device=device)
    with pytest.raises(propfan.Error, match=r"(?s)'mine'.*two rows"):
        engine.run({"x": random_array(2, 2)})
    with pytest.raises(propfan.Error, match=r"(?s)'mine'.*\(1, 2\); the shape rule gave float32 \(3, 2\)"):
        engine.run({"x": random_array(3, 2)})
    x = random_array(1, 2)
    assert_close(engine.run({"x": x}), {"y": x})


def test_rule_that_contradicts_itself_is_an_error(name, device):
    def shapes(inputs, _attributes):
        return [(np.float32, [size or 7 for size in inputs[0][1]])]

    propfan.register_operator("test", name, shapes=shapes, cpu=lambda inputs, _: inputs)
    with pytest.raises(propfan.Error, match="'mine'"):
        propfan.build(model_of(name), device=device).run({"x": random_array(2, 2)})


def test_cuda_function_alone_is_refused_on_the_cpu(name):
    propfan.register_operator("test", name, shapes=same_shape, cuda=print)
    with pytest.raises(propfan.Error, match="only a CUDA function"):
        propfan.build(model_of(name), device="reference")


def address_of(tensor):
    """The data pointer, which is the first field of a DLPack tensor."""
    capsule = tensor.__dlpack__()
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    return ctypes.c_void_p(ctypes.c_void_p.from_address(pointer(capsule, b"dltensor")).value)


@pytest.mark.gpu
def test_cuda_function_works_on_the_engines_stream(name):
    copy = ctypes.CDLL("libcuda.so.1").cuMemcpyDtoDAsync_v2

    def cuda(inputs, outputs, _attributes, stream):
        size = ctypes.c_size_t(4 * int(np.prod(inputs[0].shape)))
        assert copy(address_of(outputs[0]), address_of(inputs[0]), size, ctypes.c_void_p(stream)) == 0

    propfan.register_operator("test", name, shapes=same_shape, cuda=cuda)
    engine = propfan.build(model_of(name), device="cuda")
    assert not any(layer.on_host for layer in engine.layers)
    for _ in range(4):
        x = random_array(300, 500)
        assert_close(engine.run({"x": x}), {"y": x})


@pytest.fixture(scope="module")
def plugin(tmp_path_factory):
    compiler = shutil.which("g++", path="/usr/bin") or pytest.skip("the system has no g++")
    library = tmp_path_factory.mktemp("plugin") / "libquantile.so"
    flags = ["-std=c++20", "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", f"-I{ROOT}/include", f"-L{BUILD}/lib"]
    command = [compiler, ROOT / "examples/plugin/quantile.cpp", *flags, "-lpropfan", "-o", library]
    subprocess.run(command, check=True, env={"PATH": "/usr/bin:/bin"})
    return library


def test_plugin_on_the_command_line(plugin, cli, tmp_path, device):
    onnx.save(model_of("Quantile", "example", q=0.25), tmp_path / "model.onnx")
    x = random_array(3, 8)
    np.savez(tmp_path / "in.npz", x=x)
    cli("capability", "model.onnx", status=1)
    cli("capability", "model.onnx", "--plugin", plugin)
    cli("build", "model.onnx", "-o", "model.engine", "--device", "none", "--plugin", plugin)
    run = ("run", "model.engine", "--device", device, "--inputs", "in.npz", "--outputs", "out.npz")
    assert "custom operator 'Quantile' of domain 'example'" in cli(*run, status=1).stderr
    cli(*run, "--plugin", plugin)
    assert_close(np.load(tmp_path / "out.npz")["y"], np.quantile(x, 0.75, axis=-1).astype(np.float32))


@pytest.mark.parametrize("declared", [MATRIX, (np.float32, None)], ids=["dynamic", "unranked"])
def test_engine_names_the_operator_that_it_lacks(name, declared, cli, tmp_path):
    propfan.register_operator("test", name, shapes=same_shape, cpu=lambda inputs, _: inputs)
    propfan.build(model_of(name, declared=declared), device="none").save(tmp_path / "model.engine")
    np.savez(tmp_path / "in.npz", x=random_array(2, 2))
    result = cli("run", "model.engine", "--device", "cpu", "--inputs", "in.npz", status=1)
    assert f"needs the custom operator '{name}' of domain 'test'" in result.stderr


def test_plugin_from_python(plugin):
    propfan.load_plugin(plugin)
    x = random_array(2, 5)
    check(model_of("Quantile", "example"), {"x": x}, "reference", {"y": np.median(x, axis=-1)})
    with pytest.raises(propfan.Error, match=r"'mine'.*q must be from 0 to 1"):
        propfan.build(model_of("Quantile", "example", q=2.0), device="none")


def test_files_that_are_no_plugin(tmp_path):
    with pytest.raises(propfan.Error, match="cannot load the plugin"):
        propfan.load_plugin(tmp_path / "missing.so")
    with pytest.raises(propfan.Error, match="propfan_register_operators"):
        propfan.load_plugin(BUILD / "lib/libpropfan.so")


def test_interpreter_exits_cleanly_with_an_operator_registered():
    code = "import propfan; propfan.register_operator('test', 'Kept', shapes=print, cpu=print)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stderr == b""


def test_any_byte_but_zero_in_a_boolean_result_is_true(name, device):
    propfan.register_operator("test", name, shapes=same_shape, cpu=lambda *_: [np.uint8([0, 255, 2]).view(bool)])
    nodes = [node(name, "t", "x", domain="test"), node("Xor", "x t", "y")]
    model = make_model(nodes, {"t": (bool, [3])}, {"y": (bool, [3])}, opset={"": 21, "test": 1})
    y = propfan.build(model, device=device).run({"t": np.ones(3, bool)})["y"]
    assert y.view(np.uint8).tolist() == [1, 0, 0]
