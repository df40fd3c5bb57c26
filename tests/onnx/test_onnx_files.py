"""The structure of ONNX files: order, names, functions, stored tensors, and files that are something else."""

import io
import pickle
import zipfile

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import propfan
from support import ROOT, assert_close, check, make_model, node, oracle, parse_model, random_array

VECTOR = (np.float32, ["N"])


def refusal(model, code, **options):
    with pytest.raises(propfan.Error) as caught:
        propfan.build(model, device="none", **options)
    assert caught.value.code == code, str(caught.value)
    return str(caught.value)


def parse_with_functions(text):
    return onnx.parser.parse_model('<ir_version: 10, opset_import: ["" : 21, "local" : 1]>\n' + text)


def function(text):
    return '<domain: "local", opset_import: ["" : 21, "local" : 1]>\n' + text + "\n"


def test_unsorted_nodes_with_a_dependency_through_a_capture(device):
    model = parse_model("""g (bool c, float[N] x) => (float[N] y) {
        y = Add(r, x)
        r = If(c) <then_branch = t () => (float[] a) { a = Neg(later)  }, else_branch = e () => (float[] b) {
            b = Abs(inner)
            inner = Neg(x)
        }>
        later = Mul(x, x)
    }""")
    x = random_array(4)
    check(model, {"c": np.array(True), "x": x}, device, {"y": x - x * x})
    check(model, {"c": np.array(False), "x": x}, device, {"y": x + abs(x)})


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("[first] a = Neg(y)  y = Neg(a)", "cycle.*'first'"),
        ("y = Neg(x)  y = Abs(x)", "'y' is defined twice"),
        ("[reader] y = Neg(ghost)", r"Neg \(node 'reader'\): 'ghost' is no input"),
        ("z = Neg(x)", "'y' is no input"),
        ("y = Add(x)", r"Add \(node '#0'\): it needs 2 inputs, but has 1"),
        ("y = Relu <alpha = 1.0> (x)", "no attribute 'alpha'"),
        ("y = LeakyRelu <alpha = 1> (x)", "'alpha' must be a float"),
        ("y = ReduceSum <keepdims = 2> (x)", "'keepdims' must be 0 or 1"),
        ("y = Concat(x, x)", "'axis' is required"),
        ("n = Shape(x)  y = Add(x, n)", "'x' is float32 and 'n' is int64"),
        ("y = Not(x)", "'x'.* is float32, but must be one of: bool"),
    ],
)
def test_invalid_graphs_name_the_node_and_the_reason(body, message):
    with pytest.raises(propfan.Error, match=message) as caught:
        propfan.build(parse_model(f"g (float[N] x) => (float[N] y) {{ {body} }}"), device="none")
    assert caught.value.code == "invalid_model"


def test_operator_that_is_newer_than_the_opset():
    text, x = "g (float[N] x) => (float[N] y) { y = HardSwish(x) }", random_array(5)
    check(parse_model(text, opset=11), {"x": x}, "reference", oracle(parse_model(text), {"x": x}))


def test_inputs_and_constants_as_outputs(device):
    inputs = {"idle": random_array(3), "x": random_array(2)}
    constant = random_array(2)
    expected = {"idle": inputs["idle"], "y": -inputs["x"], "x": inputs["x"], "c": constant, "alias": -inputs["x"]}
    nodes = [node("Neg", "x", "y"), node("Identity", "y", "alias")]
    check(make_model(nodes, inputs, expected, {"c": constant}), inputs, device, expected)


def test_initializer_listed_as_an_input_is_a_constant():
    x, w = random_array(3), random_array(3)
    model = make_model([node("Add", "x w", "y")], {"x": x, "w": w}, {"y": x}, {"w": w})
    assert [port.name for port in check(model, {"x": x}, "reference", {"y": x + w}).inputs] == ["x"]


def test_names_that_would_collide_if_sanitised(device):
    names = ["a:0", "a/0", "a 0", 'a"0', "a,é=0"]
    inputs = {name: random_array(2) for name in names}
    model = make_model([node("Concat", names, ["out\n{}"], axis=0)], dict.fromkeys(names, VECTOR), ["out\n{}"])
    check(model, inputs, device, shapes=dict.fromkeys(names, (2,)))


def test_int64_constants_keep_their_range(device):
    big = np.array([2**40 + 1, -(2**62), 2**63 - 1])
    x = np.array([1, -(2**62), -5])
    nodes = [node("Add", "x big", "sum"), node("Equal", "x big", "same"), node("Max", "x big", "most")]
    expected = {"sum": x + big, "same": x == big, "most": np.maximum(x, big)}
    check(make_model(nodes, {"x": x}, expected, {"big": big}), {"x": x}, device, expected)


def test_functions_forward_attributes_and_keep_their_own_names(device):
    model = parse_with_functions(
        """g (float[N] x) => (float[N] y, float[N] t, float[N] d) {
            t = local.Outer <slope = 0.5> (x)
            y = local.Outer <slope = 3.0> (t)
            d = local.Outer(x)
        }"""
        + function("Outer <slope> (y) => (x) { t = Neg(y)  x = local.Inner <a = @slope> (t) }")
        + function(
            "Inner <a: float = 0.25> (t, low) => (y) { x = LeakyRelu <alpha: float = @a> (t)  y = Clip(x, low) }"
        )
    )

    def outer(value, slope):
        return np.where(value > 0, -value * np.float32(slope), -value)

    x = random_array(8)
    check(model, {"x": x}, device, {"y": outer(outer(x, 0.5), 3), "t": outer(x, 0.5), "d": outer(x, 0.25)})


def test_function_attribute_reaches_a_subgraph(device):
    model = parse_with_functions(
        "g (bool c, float[N] x) => (float[N] y) { y = local.Pick <k = 4.0> (c, x) }"
        + function("""Pick <k> (c, v) => (r) {
            r = If(c) <then_branch = t () => (float[] a) { f = Constant <value_float: float = @k> ()  a = Mul(v, f) },
                       else_branch = e () => (float[] b) { b = Identity(v) }>
        }""")
    )
    x = random_array(3)
    check(model, {"c": np.array(True), "x": x}, device, {"y": x * 4})


def test_recursive_function_is_refused():
    text = "g (float[N] x) => (float[N] y) { y = local.A(x) }"
    text += function("A (x) => (y) { y = local.B(x) }") + function("B (x) => (y) { y = local.A(x) }")
    assert "calls itself" in refusal(parse_with_functions(text), "invalid_model")


def test_functions_that_expand_without_bound_are_refused():
    text = "g (float[N] x) => (float[N] y) { y = local.F40(x) }" + function("F0 (x) => (y) { y = Identity(x) }")
    for level in range(1, 41):
        text += function(f"F{level} (x) => (y) {{ t = local.F{level - 1}(x)  y = local.F{level - 1}(t) }}")
    model = parse_with_functions(text)
    assert "expand to over" in refusal(model, "unsupported")
    assert ["expand to over" in problem.reason for problem in propfan.capability(model).problems] == [True]


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_initializer(indices):
    x = random_array(2, 3)
    model = make_model([node("Add", "x w", "y")], {"x": x}, {"y": x})
    values = numpy_helper.from_array(np.array([7, 9], np.float32), "w")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), [2, 3])
    model.graph.sparse_initializer.append(sparse)
    check(model, {"x": x}, "reference", {"y": x + np.array([[0, 7, 0], [0, 0, 9]], np.float32)})
    model.graph.sparse_initializer[0].dims[0] = 1
    assert "initializer 'w': its index" in refusal(model, "invalid_model")


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize(
    "name",
    [
        "FLOAT",
        "DOUBLE",
        "FLOAT16",
        "BFLOAT16",
        "FLOAT8E5M2",
        "FLOAT4E2M1",
        "BOOL",
        "INT2",
        "INT4",
        "UINT4",
        "INT8",
        "UINT16",
        "UINT32",
        "UINT64",
    ],
)
def test_stored_tensors_of_every_encoding(name, raw):
    number = getattr(TensorProto, name)
    signed = not name.startswith(("U", "BOOL"))
    values = np.array([1, 0, -2 if signed else 1, 1, -1 if signed else 0]).astype(
        helper.tensor_dtype_to_np_dtype(number)
    )
    tensor = numpy_helper.from_array(values) if raw else helper.make_tensor("c", number, [5], values)
    model = make_model([node("Constant", [], "y", value=tensor)], {}, {"y": values}, opset=25)
    check(model, {}, "reference", {"y": values})


@pytest.mark.parametrize(("dims", "message"), [([4], "needs 16 bytes, but it has 12"), ([2**62, 8], "impossible")])
def test_tensor_whose_data_does_not_match_its_shape(dims, message):
    model = make_model([node("Add", "x w", "y")], {"x": VECTOR}, {"y": VECTOR}, {"w": random_array(3)})
    model.graph.initializer[0].dims[:] = dims
    assert message in refusal(model, "invalid_model")


class External:
    """A model that adds two weights from one side file."""

    def __init__(self, folder, location="weights.bin"):
        self.weights = random_array(2, 3)
        self.data = b"pad" + self.weights.tobytes()
        self.model = make_model([node("Sum", "x a b", "y")], {"x": VECTOR}, {"y": VECTOR})
        for index, name in enumerate("ab"):
            tensor = self.model.graph.initializer.add(name=name, dims=[3], data_type=1, data_location=1)
            for key, value in {"location": location, "offset": 3 + 12 * index, "length": 12}.items():
                tensor.external_data.add(key=key, value=str(value))
        folder.mkdir(parents=True, exist_ok=True)
        self.path = folder / "model.onnx"
        self.path.write_bytes(self.model.SerializeToString())

    def check(self, source, **options):
        x = random_array(3)
        return check(source, {"x": x}, "reference", {"y": x + self.weights.sum(0)}, **options)


def test_external_data_is_found_from_the_model_and_copied(tmp_path, monkeypatch):
    external = External(tmp_path / "model", "sub/weights.bin")
    side = tmp_path / "model/sub/weights.bin"
    side.parent.mkdir()
    side.write_bytes(external.data)
    monkeypatch.chdir(tmp_path)
    external.check("model/model.onnx")
    external.check(external.model, external_data_dir="model")
    assert "external_data_dir" in refusal(external.model, "invalid_argument")
    monkeypatch.chdir(tmp_path / "model")
    engine = external.check("model.onnx")
    side.write_bytes(b"")
    assert_close(engine.run({"x": np.zeros(3, np.float32)}), {"y": external.weights.sum(0)})


def test_external_data_in_a_hugging_face_cache(tmp_path):
    entry = tmp_path / "models--org--name"
    external = External(entry / "snapshots/abc/onnx")
    (entry / "blobs").mkdir()
    (entry / "blobs/1").write_bytes(external.data)
    external.path.rename(entry / "blobs/2")
    external.path.symlink_to("../../../blobs/2")
    external.path.with_name("weights.bin").symlink_to("../../../blobs/1")
    external.check(external.path)


@pytest.mark.parametrize("location", ["../other/weights.bin", "sub/../../other/weights.bin", "absolute", "link", "dir"])
def test_external_data_cannot_leave_the_folder(tmp_path, location):
    outside = tmp_path / "other/weights.bin"
    external = External(tmp_path / "model", {"absolute": outside, "dir": "dir/weights.bin"}.get(location, location))
    outside.parent.mkdir()
    outside.write_bytes(external.data)
    (tmp_path / "model/link").symlink_to(outside)
    (tmp_path / "model/dir").symlink_to(outside.parent)
    assert "outside the model's folder" in refusal(external.path, "invalid_model")


def test_external_data_that_is_missing_or_short(tmp_path):
    external = External(tmp_path)
    assert "weights.bin' is missing" in refusal(external.path, "io")
    (tmp_path / "weights.bin").write_bytes(external.data[:-1])
    assert "cut off" in refusal(external.path, "invalid_model")
    (tmp_path / "weights.bin").write_bytes(LFS_POINTER)
    assert "Git LFS pointer" in refusal(external.path, "invalid_model")


def checkpoint():
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr("archive/data.pkl", b"")
    return content.getvalue()


LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12\n"
OTHER_FILES = {
    "is empty": b"",
    "Git LFS pointer": LFS_POINTER,
    "HTML page": b"\n<!DOCTYPE html><html><body>404</body></html>",
    "text file": b'{"error": "not found"}',
    "PyTorch checkpoint": checkpoint(),
    "Python pickle": pickle.dumps({"weights": [1.0]}),
    "TensorRT plan": b"ftrt" + bytes(100),
    "a TensorRT plan": b"vtrt" + bytes(100),
    "safetensors": (16).to_bytes(8, "little") + b'{"w": {}}       ',
    "cut off": (ROOT / "tests/data/tiny_bert.dynamo.onnx").read_bytes()[:50_000],
    "not an ONNX model": bytes(range(255, 0, -1)),
}


@pytest.mark.parametrize("what", OTHER_FILES)
def test_other_files_are_named_for_what_they_are(tmp_path, what):
    path = tmp_path / "model.onnx"
    path.write_bytes(OTHER_FILES[what])
    message = refusal(path, "invalid_model")
    assert str(path) in message
    assert what in message.replace(str(path), "")


@pytest.mark.parametrize("path", sorted((ROOT / "tests/data").glob("tiny_*.onnx")), ids=lambda path: path.name)
def test_shape_arithmetic_of_exporters_vanishes(path):
    assert [layer.kind for layer in propfan.build(path, device="none").layers if layer.on_host] == []
