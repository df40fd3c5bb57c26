"""What an engine is tuned for: several profiles, samples and values, and the bounds on its outputs' sizes."""

import json

import numpy as np
import onnx
import pytest

import propfan
from support import assert_close, oracle, parse_model, random_array

PRODUCT = parse_model("g (float[batch, length, 8] x) => (y) { y = MatMul(x, w) }", constants={"w": random_array(8, 4)})
EXPAND = parse_model(
    """g (float[1, 1] x, int64[2] size) => (y) {
        two = Constant<value = int64 {2}>()
        twice = Mul(size, two)
        wide = Expand(x, twice)
        y = Relu(wide)
    }"""
)
PROFILES = [{"dims": {"batch": (1, 1, 32)}}, {"shapes": {"x": [(33, 4, 8), (64, 4, 8), (64, 9, 8)]}}]


def test_each_profile_takes_what_it_leaves_open_from_the_other_options(device):
    engine = propfan.build(PRODUCT, device=device, profiles=PROFILES, dims={"length": (2, 3, 5), "batch": 7})
    expected = ({"x": ((1, 2, 8), (1, 3, 8), (32, 5, 8))}, {"x": ((33, 4, 8), (64, 4, 8), (64, 9, 8))})
    assert engine.info.profiles == expected
    for shape in ((1, 3, 8), (20, 5, 8), (64, 9, 8)):
        inputs = {"x": random_array(*shape)}
        assert_close(engine.run(inputs), oracle(PRODUCT, inputs))
    assert propfan.load(engine.to_bytes(), device=device).info.profiles == expected


def test_only_the_nearest_profile_widens():
    engine = propfan.build(PRODUCT, device="cpu", profiles=PROFILES, dims={"length": 4})
    engine.run({"x": random_array(70, 4, 8)})
    assert [profile["x"][2] for profile in engine.info.profiles] == [(32, 4, 8), (70, 9, 8)]


def test_strict_shapes_need_one_profile_that_holds_every_size():
    engine = propfan.build(PRODUCT, device="cpu", profiles=PROFILES, dims={"length": 4}, strict_shapes=True)
    engine.run({"x": random_array(32, 4, 8)})
    engine.run({"x": random_array(33, 9, 8)})
    with pytest.raises(propfan.Error, match="size 30 on axis 0, outside the range 33 to 64"):
        engine.run({"x": random_array(30, 9, 8)})


def test_a_range_that_starts_empty_compiles_nothing_in_a_run(messages):
    model = parse_model("g (float[n] x, int64[1] end) => (y) { s = Shape(x) y = Reshape(x, s) }")
    engine = propfan.build(model, device="cpu", dims={"n": (0, 4, 8)})
    messages.clear()
    assert engine.run({"x": random_array(0), "end": np.array([1])})["y"].shape == (0,)
    assert not [message for message in messages if "compiling" in message]


def test_samples_give_the_extremes_and_the_most_frequent_shape():
    def samples():
        return ({"x": np.empty(shape)} for shape in [(2, 9, 8), (4, 5, 8), (4, 5, 8), (6, 3, 8)])

    def range_with(**options):
        return propfan.build(PRODUCT, device="none", samples=samples(), **options).inputs[0].range

    assert range_with() == ((2, 3, 8), (4, 5, 8), (6, 9, 8))
    assert range_with(max_batch_size=16) == ((1, 3, 8), (16, 5, 8), (16, 9, 8))
    assert range_with(dims={"length": 7}) == ((2, 7, 8), (4, 7, 8), (6, 7, 8))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (PRODUCT, {"samples": [{"x": np.empty((1, 2, 7))}]}, "sample 0 has the shape 1x2x7 for input 'x'"),
        (PRODUCT, {"samples": [{"z": np.empty(1)}]}, "'z'.*'x'"),
        (PRODUCT, {"samples": {"x": np.empty(1)}}, "an iterable of dicts"),
        (PRODUCT, {"profiles": [{"batch": 1}]}, '"shapes" and "dims"'),
        (PRODUCT, {"profiles": [{"dims": {"b": 1}}]}, "no dynamic dimension named 'b'"),
        (PRODUCT, {"values": {"x": [1]}}, "needs integers of a fixed shape"),
        (EXPAND, {"values": {"size": [1]}}, "has 2 elements, but 1 values"),
        (EXPAND, {"values": {"size": [[3, 3], [2, 3], [4, 4]]}}, "element 0 has 3:2:4"),
    ],
)
def test_bad_ranges_are_refused(model, options, message):
    with pytest.raises(propfan.Error, match=message) as caught:
        propfan.build(model, device="none", **options)
    assert caught.value.code == "invalid_argument"


def test_values_bound_the_outputs_and_widen(device):
    assert propfan.build(EXPAND, device="none").output_shapes({}) == {"y": (None, None)}
    engine = propfan.build(EXPAND, device=device, values={"size": [(1, 2), (3, 4), (5, 6)]})
    assert engine.output_shapes({}) == {"y": (10, 12)}
    inputs = {"x": np.float32([[2]]), "size": np.array([7, 3])}
    assert_close(engine.run(inputs), oracle(EXPAND, inputs))
    loaded = propfan.load(engine.to_bytes(), device=device, strict_shapes=True)
    assert loaded.inputs[1].values == ((1, 2), (3, 4), (7, 6))
    assert loaded.output_shapes({}) == {"y": (14, 12)}
    with pytest.raises(propfan.Error, match="element 1 of input 'size' is 7, outside the range 2 to 6"):
        loaded.run(inputs | {"size": np.array([7, 7])})


@pytest.mark.parametrize(
    ("nodes", "bound"),
    [
        ("y = NonZero(x)", (2, 15)),
        ("i = NonZero(x) t = Transpose(i) g = GatherND(x, t) y = Concat<axis = 0>(g, g)", (30,)),
        ("m = ReduceMax<keepdims = 0>(x, one) b = Cast<to = 9>(m) y = Compress<axis = 0>(x, b)", (3, 5)),
        ("y = Unique(x)", (15,)),
    ],
)
def test_the_bound_on_a_count_is_reached_when_everything_counts(nodes, bound):
    model = parse_model(f"g (float[n, 5] x) => (y) {{ {nodes} }}", constants={"one": np.array([1])})
    engine = propfan.build(model, device="cpu")
    assert engine.output_shapes({"x": (3, 5)}) == {"y": bound}
    assert engine.run({"x": np.arange(1, 16, dtype=np.float32).reshape(3, 5)})["y"].shape == bound


def test_a_buffer_of_the_bound_takes_the_kept_boxes(device):
    model = parse_model(
        "g (float[1, n, 4] boxes, float[1, 2, n] scores) => (y) { y = NonMaxSuppression(boxes, scores, most) }",
        constants={"most": np.array([100])},
    )
    engine = propfan.build(model, device=device)
    inputs = {"boxes": np.float32([[[i, 0, i + 1, 1] for i in range(6)]]), "scores": random_array(1, 2, 6)}
    bound = engine.output_shapes({name: values.shape for name, values in inputs.items()})["y"]
    assert bound == (12, 3)
    context = engine.make_context()
    context.enqueue(inputs, {"y": np.empty(bound, np.int64)})
    assert context.wait() == {"y": bound}


def test_profiles_and_values_on_the_command_line(cli, tmp_path):
    onnx.save(PRODUCT, tmp_path / "product.onnx")
    cli("build", "product.onnx", "-o", "engine", "--dim", "batch=1:1:4,5:32:64", "--dim", "length=3", "--device", "cpu")
    report = json.loads(cli("inspect", "engine", "--json").stdout)
    assert [profile["x"]["opt"] for profile in report["profiles"]] == [[1, 3, 8], [32, 3, 8]]
    assert report["built_by"] == f"Propfan {propfan.__version__}"
    assert report["workspace_bytes"] == 256 << 20
    assert "tuned for 1x3x8:1x3x8:4x3x8,5x3x8:32x3x8:64x3x8" in cli("inspect", "engine").stdout
    refused = cli("inspect", "product.onnx", "--dim", "batch=1,2", "--dim", "length=1,2,3", status=2)
    assert "one for each profile" in refused.stderr
    onnx.save(EXPAND, tmp_path / "expand.onnx")
    assert "values 1x2:3x4:5x6" in cli("inspect", "expand.onnx", "--values", "size=1x2:3x4:5x6").stdout
    cli(
        "run", "expand.onnx", "--values", "size=1x2:3x4:5x6", "--strict-shapes", "--device", "cpu", "--outputs", "y.npy"
    )
    assert np.load(tmp_path / "y.npy").shape == (6, 8)
