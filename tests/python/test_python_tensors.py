"""What the Python module takes as a tensor, and what it gives back."""

import gc

import ml_dtypes
import numpy as np
import onnx
import pytest

import propfan
from support import assert_close, node_model, parse_model, random_array

NUMPY_TYPES = "float32 float16 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64 bool"
ML_TYPES = (
    "bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn"
    " int4 uint4 int2 uint2"
)
DTYPES = [*map(np.dtype, NUMPY_TYPES.split()), *(np.dtype(getattr(ml_dtypes, name)) for name in ML_TYPES.split())]


class Foreign:
    """A tensor of another library: it has nothing but DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class OldForeign(Foreign):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


def engine_of(op_type, dtype=np.float32, shape=("rows", "columns"), device="cpu", **attributes):
    return propfan.build(node_model(op_type, {"x": (dtype, shape)}, opset=25, **attributes), device=device)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_type_goes_in_and_comes_out(dtype, device):
    unsigned = dtype.name.startswith("uint") or dtype.name == "float8_e8m0fnu"
    x = np.array([[1, 2 if unsigned else -2], [1, 1]]).astype(dtype)
    assert_close(engine_of("Transpose", dtype, device=device).run({"x": x}), {"y": x.T}, 0, 0)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.int2])
def test_narrow_integers_keep_their_sign(dtype):
    x = np.array([[-2, -1, 0, 1]]).astype(dtype)
    assert engine_of("Cast", dtype, to=6).run({"x": x})["y"].tolist() == [[-2, -1, 0, 1]]


def unaligned(array):
    memory = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    memory[...] = array
    return memory


LAYOUTS = {
    "transposed": lambda array: array.T,
    "sliced": lambda array: array[1:, ::2],
    "reversed": lambda array: array[::-1],
    "broadcast and read-only": lambda array: np.broadcast_to(array[0], array.shape),
    "empty": lambda array: array[:0],
}


@pytest.mark.parametrize("layout", [*LAYOUTS.values(), unaligned, lambda array: array.astype(">f4")])
def test_arrays_may_have_any_layout(layout):
    x = layout(random_array(4, 6))
    assert_close(engine_of("Neg").run({"x": x}), {"y": -x.astype(np.float32)})


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_dlpack_tensors_may_have_any_strides(layout, device):
    x = layout(random_array(4, 6))
    assert_close(engine_of("Neg", device=device).run({"x": Foreign(x)}), {"y": -x})


def test_dlpack_from_before_version_1():
    x = random_array(2, 3)
    assert_close(engine_of("Neg").run({"x": OldForeign(x)}), {"y": -x})


def test_torch_tensors():
    torch = pytest.importorskip("torch")
    engine, x = engine_of("Neg"), torch.randn(3, 4, requires_grad=True)
    assert_close(engine.run({"x": x.T}), {"y": -x.T.detach().numpy()})
    for unreadable in (torch.complex(x, x).conj().imag, x.to_sparse(), x.to("meta")):
        with pytest.raises(propfan.Error, match=r"^input 'x': .*$"):
            engine.run({"x": unreadable})


@pytest.mark.parametrize("x", [np.float32(3), np.array(3, np.float32), 3.0, 3])
def test_scalars(x):
    assert_close(engine_of("Neg", shape=()).run({"x": x}), {"y": np.float32(-3)})


def test_lists_take_the_type_of_the_model():
    assert_close(engine_of("Neg", np.int8).run({"x": [[1, 2]]}), {"y": np.array([[-1, -2]], np.int8)})


@pytest.mark.parametrize(
    "x",
    [
        [[1.5]],
        [[300]],
        [["1"]],
        [[1], [2, 3]],
        None,
        {"a": 1},
        np.ones((1, 1), np.float32),
        np.ones((1, 1), np.complex64),
        np.array([[object()]]),
        Foreign(np.ones((1, 1), np.complex64)),
    ],
)
def test_what_is_no_int8_tensor_is_refused_by_name(x):
    with pytest.raises(propfan.Error, match="'x'") as caught:
        engine_of("Neg", np.int8).run({"x": x})
    assert caught.value.code == "invalid_input"


@pytest.mark.parametrize("dtype", [object, str])
def test_strings(dtype):
    x = np.array([["", "naïve", "a\0b"]], dtype)
    assert engine_of("Transpose", object).run({"x": x})["y"].tolist() == [[""], ["naïve"], ["a\0b"]]


def test_bytes_that_are_not_utf8_survive():
    y = engine_of("Identity", object).run({"x": np.array([[b"\xff"]], object)})["y"]
    assert y[0, 0].encode(errors="surrogateescape") == b"\xff"


def test_sequences_are_lists_and_share_nothing_with_the_inputs(device):
    model = parse_model("g (seq(float[N]) s, float[N] x) => (seq(float[N]) t) { t = SequenceInsert(s, x) }")
    first, second = random_array(2), random_array(3)
    engine = propfan.build(model, device=device)
    result = engine.run({"s": [first], "x": second})
    assert_close(result, {"t": [first, second]})
    assert not np.shares_memory(result["t"][0], first)
    with pytest.raises(propfan.Error, match="'s': expected a list"):
        engine.run({"s": first, "x": second})


def test_an_empty_optional_is_none(device):
    model = parse_model("g (optional(float[2]) x) => (optional(float[2]) y) { y = Identity(x) }")
    engine, x = propfan.build(model, device=device), random_array(2)
    assert engine.run({"x": None}) == engine.run({}) == {"y": None}
    assert_close(engine.run({"x": x}), {"y": x})


def test_results_belong_to_the_caller(device):
    engine, x = engine_of("Identity", device=device), random_array(2, 3)
    original = x.copy()
    y = engine.run({"x": x})["y"]
    x += 1
    engine.run({"x": x})
    del engine
    gc.collect()
    assert_close(y, original)
    assert y.flags.writeable


def test_enqueue_fills_a_buffer_whose_shape_is_a_capacity():
    context, x = engine_of("Neg").make_context(), random_array(2, 3)
    for wrap in (np.asarray, Foreign):
        buffer = np.full(10, 7, np.float32)
        context.enqueue({"x": wrap(x)}, {"y": wrap(buffer)})
        assert context.wait() == {"y": (2, 3)}
        assert buffer.tolist() == [*(-x).ravel(), 7, 7, 7, 7]


@pytest.mark.parametrize(
    "buffer",
    [
        np.zeros(5, np.float32),
        np.zeros(6, np.float64),
        np.zeros(12, np.float32)[::2],
        np.frombuffer(bytes(24), np.float32),
        Foreign(np.frombuffer(bytes(24), np.float32)),
        Foreign(np.zeros(12, np.float32)[::2]),
        [0.0] * 6,
    ],
)
def test_enqueue_refuses_a_buffer_that_it_cannot_fill(buffer):
    with pytest.raises(propfan.Error, match="'y'"):
        engine_of("Neg").make_context().enqueue({"x": random_array(2, 3)}, {"y": buffer})


@pytest.mark.parametrize("step", [1, 2])
def test_any_byte_but_zero_is_true(device, step):
    model = parse_model(
        """g (bool[3] x, bool[3] t) => (float[3] y, bool[3] both, bool[3] one, bool[3] same) {
          y = Cast<to = 1>(x)  both = And(x, t)  one = Xor(x, t)  same = Equal(x, t)
        }"""
    )
    mask = np.uint8([0, 255, 2]).repeat(step)
    results = propfan.build(model, device=device).run({"x": mask.view(bool)[::step], "t": np.ones(3, bool)})
    assert [value.tolist() for value in results.values()] == [[0, 1, 1], [0, 1, 1], [1, 0, 0], [0, 1, 1]]
    assert mask.max() == 255


@pytest.mark.parametrize("source", ["sequence", "initializer", "npz", "pb"])
def test_any_byte_but_zero_is_true_wherever_it_comes_from(device, source, cli, tmp_path):
    mask = np.uint8([0, 255, 2]).view(bool)
    ports, start, constants, inputs = {
        "sequence": (", seq(bool[3]) s", "x = SequenceAt(s, first)", {"first": np.int64(0)}, {"s": [mask]}),
        "initializer": ("", "", {"x": mask}, {}),
    }.get(source, (", bool[3] x", "", {}, {"x": mask}))
    model = parse_model(f"g (bool[3] t{ports}) => (bool[3] y) {{ {start}  y = Xor(x, t) }}", constants)
    inputs = {"t": np.ones(3, bool)} | inputs
    if source in ("npz", "pb"):
        onnx.save(model, tmp_path / "m.onnx")
        np.savez(tmp_path / "npz", **inputs)
        (tmp_path / "pb").mkdir()
        for number, (name, array) in enumerate(inputs.items()):
            onnx.save_tensor(onnx.numpy_helper.from_array(array, name), tmp_path / f"pb/input_{number}.pb")
        cli(
            "run",
            "m.onnx",
            "--inputs",
            "npz.npz" if source == "npz" else "pb",
            "--outputs",
            "out.npz",
            "--device",
            device,
        )
        y = np.load(tmp_path / "out.npz")["y"]
    else:
        y = propfan.build(model, device=device).run(inputs)["y"]
    assert y.view(np.uint8).tolist() == [1, 0, 0] and mask.view(np.uint8).max() == 255
