"""Tensor files as NumPy and ONNX write them, taken through `propfan run` on a model that changes nothing."""

import io
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from support import assert_close, make_model, node, parse_model, random_array

X = random_array(2, 3, 4, seed=1)


@pytest.fixture
def echo(cli, tmp_path, monkeypatch):
    """Runs an Identity of the given type and shape, which writes y.npy."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, dtype=np.float32, shape=("n", 3, 4), status=0):
        port = (dtype, shape)
        onnx.save(make_model([node("Identity", "x", "y")], {"x": port}, {"y": port}), "echo.onnx")
        outputs = [] if "--outputs" in arguments else ["--outputs", "y.npy"]
        return cli("run", "echo.onnx", "--device", "reference", *arguments, *outputs, status=status)

    return run


def npy_bytes(array, **options):
    file = io.BytesIO()
    np.lib.format.write_array(file, array, **options)
    return file.getvalue()


@pytest.mark.parametrize("dtype", ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"])
def test_numpy_types(echo, dtype):
    x = random_array(2, 3, 4, dtype=dtype)
    np.save("x.npy", x)
    echo("--input", "x=x.npy", dtype=dtype)
    assert_close(np.load("y.npy"), x, 0, 0)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.int4])
def test_types_that_numpy_stores_as_bytes(echo, dtype):
    x = np.array([-8, -1, 0, 7]).astype(dtype)
    np.save("x.npy", x)
    assert "-8 -1 0 7" in echo("--input", "x=x.npy", dtype=dtype, shape=[4]).stdout
    assert np.load("y.npy").view(dtype).astype(int).tolist() == [-8, -1, 0, 7]


@pytest.mark.parametrize("shape", [(), (0,), (1,), (3, 0, 2)])
def test_scalars_and_empty_arrays(echo, shape):
    np.save("x.npy", x := random_array(*shape))
    echo("--inputs", "x.npy", shape=shape)
    assert_close(np.load("y.npy"), x, 0, 0)


@pytest.mark.parametrize("dtype", ["<U9", ">U9", "S"])
def test_strings(echo, dtype):
    words = [["", "plain"], ["naïve €", "🚀"]]
    stored = np.strings.encode(words, "utf-8") if dtype == "S" else np.array(words, dtype)
    np.save("x.npy", np.asfortranarray(stored))
    echo("--input", "x=x.npy", dtype=object, shape=(2, 2))
    assert np.load("y.npy").tolist() == words


WAYS_TO_STORE = {
    "fortran.npy": lambda path: np.save(path, np.asfortranarray(X)),
    "big_endian.npy": lambda path: np.save(path, X.astype(">f4")),
    "version_2.npy": lambda path: path.write_bytes(npy_bytes(X, version=(2, 0))),
    "version_3.npy": lambda path: path.write_bytes(npy_bytes(X, version=(3, 0))),
    "compressed.npz": lambda path: np.savez_compressed(path, x=X),
    "unnamed.npz": lambda path: np.savez(path, X),
    "tensor.pb": lambda path: onnx.save_tensor(numpy_helper.from_array(X), path),
}


@pytest.mark.parametrize("name", WAYS_TO_STORE)
def test_ways_to_store_an_array(echo, name):
    WAYS_TO_STORE[name](Path(name))
    echo("--inputs", name)
    assert_close(np.load("y.npy"), X, 0, 0)


def test_raw_bytes_take_their_shape_from_the_model(echo):
    X.tofile("x.bin")
    echo("--input", "x=x.bin")
    assert_close(np.load("y.npy"), X, 0, 0)
    assert "do not tell the shape" in echo("--input", "x=x.bin", shape=("n", "m"), status=2).stderr
    echo("--input", "x=x.bin", "--shape", "x=4x6", shape=("n", "m"))
    assert_close(np.load("y.npy"), X.reshape(4, 6), 0, 0)
    assert "a multiple of 20 raw bytes" in echo("--input", "x=x.bin", shape=("n", 5), status=2).stderr
    assert "expected 48 raw bytes" in echo("--input", "x=x.bin", shape=(3, 4), status=2).stderr


@pytest.mark.parametrize(("given", "wanted"), [("f8", "f4"), ("i4", "i8"), ("i8", "i4"), ("?", "i8")])
def test_types_are_converted_with_a_notice(echo, given, wanted):
    np.save("x.npy", x := random_array(2, 3, 4, dtype=given))
    assert f"converted from {np.dtype(given)} to {np.dtype(wanted)}" in echo("--inputs", "x.npy", dtype=wanted).stderr
    assert_close(np.load("y.npy"), x.astype(wanted), 0, 0)


@pytest.mark.parametrize(
    ("x", "wanted"),
    [
        (np.int64([1, 2**31]), "i4"),
        (np.int64([1, -1]), "u8"),
        (np.uint64([1, 2**63]), "i8"),
        (np.int64([1, 2]), "?"),
        (np.float64([1, 1e39]), "f4"),
    ],
)
def test_a_value_that_does_not_fit_is_refused(echo, x, wanted):
    np.save("x.npy", x)
    assert "at [1] does not fit" in echo("--inputs", "x.npy", dtype=wanted, shape=[2], status=2).stderr


def zipped(name, content):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(name, content)
    return file.getvalue()


BAD_FILES = {
    "short.npy": (npy_bytes(X)[:-1], "cut off"),
    "header.npy": (npy_bytes(X)[:40], "cut off"),
    "huge.npy": (npy_bytes(X).replace(b"(2, 3, 4), }" + b" " * 12, b"(2000000000000, 3, 4), }"), "cut off"),
    "negative.npy": (npy_bytes(X).replace(b"(2, 3", b"(-2,3"), "damaged"),
    "objects.npy": (npy_bytes(np.array([{}], object)), "pickled"),
    "fields.npy": (npy_bytes(np.zeros(2, "f4,i4")), "named fields"),
    "complex.npy": (npy_bytes(X.astype(np.complex64)), "<c8"),
    "empty.npz": (b"", "expected an .npz"),
    "short.npz": (zipped("x.npy", npy_bytes(X))[:-30], "cut off"),
    "flipped.npz": (zipped("x.npy", npy_bytes(X)).replace(X.tobytes()[:4], b"flip"), "CRC"),
    "tensors.pt": (zipped("archive/data.pkl", b""), "PyTorch"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_bad_files_are_named_for_what_they_are(echo, name):
    content, message = BAD_FILES[name]
    Path(name).write_bytes(content)
    error = echo("--inputs", name, status=2).stderr
    assert name in error
    assert message in error
    assert not Path("y.npy").exists()


def test_folders_of_protos(echo):
    Path("data").mkdir()
    assert "expected input_0.pb" in echo("--inputs", "data", status=2).stderr
    onnx.save_tensor(numpy_helper.from_array(X), "data/input_0.pb")
    echo("--inputs", "data", "--outputs", "data")
    written = onnx.load_tensor("data/output_0.pb")
    assert written.name == "y"
    assert_close(numpy_helper.to_array(written), X, 0, 0)
    onnx.save_tensor(numpy_helper.from_array(X), "data/input_1.pb")
    assert "too many" in echo("--inputs", "data", status=2).stderr


def test_names_in_protos_beat_their_numbers(cli, tmp_path):
    onnx.save(parse_model("g (float a, float b) => (float y) { y = Sub(a, b) }"), tmp_path / "model.onnx")
    for number, (name, value) in enumerate([("b", 1), ("a", 5)]):
        onnx.save_tensor(numpy_helper.from_array(np.float32(value), name), tmp_path / f"input_{number}.pb")
    assert cli("run", "model.onnx", "--inputs", ".").stdout.split() == ["y", "float32", "scalar", "4"]


def test_sequences_need_a_folder(cli, tmp_path):
    x, y = (helper.make_tensor_sequence_value_info(name, onnx.TensorProto.FLOAT, None) for name in "xy")
    graph = helper.make_graph([node("Identity", "x", "y")], "g", [x], [y])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)]), tmp_path / "model.onnx")
    (tmp_path / "input_0.pb").write_bytes(numpy_helper.from_list([X, X[0]]).SerializeToString())
    cli("run", "model.onnx", "--inputs", ".", "--outputs", "out")
    assert_close(
        numpy_helper.to_list(onnx.SequenceProto.FromString((tmp_path / "out/output_0.pb").read_bytes())), [X, X[0]]
    )
    assert "folder" in cli("run", "model.onnx", "--inputs", ".", "--outputs", "out.npz", status=2).stderr
    assert not (tmp_path / "out.npz").exists()
