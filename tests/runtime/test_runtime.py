"""Ranges, contexts, threads, carried state and the profiler, on every device."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import propfan
from support import ROOT, assert_close, check, parse_model, random_array

DATA = ROOT / "tests/data"
SUM = parse_model("g (float[N, S] a, float[N, S] b) => (float[N, S] y) { [plus] y = Add(a, b) }")
DECODER = parse_model(
    """g (float[1, 4] token, float[T, 4] past, float[4] bias) => (float[1, 4] y, float[U, 4] present) {
        present = Concat<axis = 0>(past, token)
        total = ReduceSum(present, axes)
        y = Add(total, bias)
    }""",
    {"axes": [0]},
)


def pair(*shape):
    return {"a": random_array(*shape), "b": random_array(*shape)}


@pytest.mark.parametrize(
    ("options", "a", "b"),
    [
        ({}, [(1, 128)] * 3, None),
        ({"max_batch_size": 4}, [(1, 128), (4, 128), (4, 128)], None),
        ({"max_batch_size": 4, "dims": {"N": (2, 3, 5)}}, [(2, 128), (3, 128), (5, 128)], None),
        ({"max_batch_size": 4, "shapes": {"a": (2, 7)}}, [(2, 7)] * 3, None),
        ({"dims": {"S": (1, 7, 9)}, "shapes": {"a": (2, 7)}}, [(2, 7)] * 3, [(2, 1), (2, 7), (2, 9)]),
    ],
)
def test_which_option_sets_a_range(options, a, b):
    engine = propfan.build(SUM, device="none", **options)
    assert [list(port.range) for port in engine.inputs] == [a, b or a]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shapes": {"c": (1, 4)}}, "no input named 'c'; its inputs are: 'token', 'past', 'bias'"),
        ({"shapes": {"past": (4,)}}, "input 'past' has rank 2, but the shape 4 was given"),
        ({"shapes": {"past": (4, 5)}}, "axis 1 of input 'past' is always 4"),
        ({"dims": {"batch": 1}}, "no dynamic dimension named 'batch'; they have: 'T'"),
        ({"dims": {"T": (3, 2, 4)}}, "min <= opt <= max"),
    ],
)
def test_a_wrong_range_is_refused(options, message):
    with pytest.raises(propfan.Error, match=message) as caught:
        propfan.build(DECODER, device="none", **options)
    assert caught.value.code == "invalid_argument"


def test_default_sizes_are_ones_that_the_model_can_take(device):
    model = parse_model("g (float[A, B] a, float[C, D] b) => (float[A, D] y) { y = MatMul(a, b) }")
    a, b = check(model, {"a": random_array(2, 3), "b": random_array(3, 4)}, device).inputs
    assert a.range[1][1] == b.range[1][0]


def test_a_model_that_no_guessed_size_fits_is_compiled_for_its_first_inputs(device):
    model = parse_model("g (float[N] x) => (float[M, 5003] y) { r = Reshape(x, s)  y = Relu(r) }", {"s": [-1, 5003]})
    check(model, {"x": random_array(10006)}, device)


def test_sizes_that_nobody_gave_a_range_for_are_no_news(capfd):
    for options in ({}, {"dims": {"N": 2}}, {"samples": [pair(2, 2)]}):
        engine = propfan.build(SUM, device="cpu", **options)
        engine.run(pair(5, 300))
        assert engine.inputs[0].range[2] == (5, 300)
    propfan.calibrate(SUM, [pair(2, 2), pair(5, 7)], device="cpu")
    assert capfd.readouterr().err == ""


def test_a_shape_outside_the_range_widens_it_and_saving_keeps_that(device, capfd):
    engine = propfan.build(SUM, device=device, dims={"N": (2, 2, 3), "S": 4})
    engine.run(pair(3, 4))
    assert "range" not in capfd.readouterr().err
    for _ in range(2):
        inputs = pair(5, 1)
        assert_close(engine.run(inputs)["y"], inputs["a"] + inputs["b"])
    [line] = capfd.readouterr().err.splitlines()
    assert "input 'a' of shape 5x1 is outside the range" in line
    with pytest.raises(propfan.Error, match=r"node 'plus'.*'a' 9x9, 'b' 8x9"):
        engine.run({"a": random_array(9, 9), "b": random_array(8, 9)})
    for holder in (engine, propfan.load(engine.to_bytes(), device="none")):
        assert holder.inputs[1].range == ((2, 1), (2, 4), (5, 4))


def test_strict_shapes_refuse_what_is_outside(device):
    content = propfan.build(SUM, device="none", dims={"N": (2, 2, 3), "S": 4}).to_bytes()
    engine = propfan.load(content, device=device, strict_shapes=True)
    for rows in (1, 4, 4):
        with pytest.raises(propfan.Error, match=f"input 'a' .* size {rows} on axis 0, outside the range 2 to 3"):
            engine.run(pair(rows, 4))
    assert engine.run(pair(3, 4))["y"].shape == (3, 4)


def test_dimension_names_are_only_hints(device):
    check(SUM, {"a": random_array(3, 1), "b": random_array(1, 5)}, device, dims={"N": 2, "S": 2})


def test_output_shapes_before_running():
    assert propfan.build(DECODER, device="none").output_shapes({"past": (9, 4)}) == {"y": (1, 4), "present": (10, 4)}
    engine = propfan.build(parse_model("g (float[N, S] x) => (int64[2, C] y) { y = NonZero(x) }"), device="none")
    assert engine.output_shapes({"x": (2, 3)}) == {"y": (2, 6)}
    for shapes, message in [({}, "shape of input 'x' is missing"), ({"x": (2,)}, "rank 2"), ({"z": (1,)}, "'z'")]:
        with pytest.raises(propfan.Error, match=message):
            engine.output_shapes(shapes)


def test_threads_with_changing_shapes_give_single_threaded_results(device):
    engine = propfan.build(DATA / "tiny_bert.torchscript.onnx", device=device)
    shapes = [(1 + case % 3, 1 + case) for case in range(12)]
    cases = [
        {port.name: random_array(*shape, dtype=bool).astype(np.int64) for port in engine.inputs} for shape in shapes
    ]

    def run_all(first):
        context = engine.make_context()
        return {index: context.run(cases[index]) for index in np.roll(range(len(cases)), first)}

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(run_all, range(8)))
    expected = run_all(0)
    for result in results:
        np.testing.assert_equal(result, expected)


def test_a_decoder_carries_its_state(device):
    context = propfan.build(DECODER, device=device).make_context()
    context.carry("present", "past")
    bias, tokens = random_array(4), random_array(20, 1, 4)
    lent = bias.copy()
    context.bind("bias", lent)
    lent[:] = 0
    with pytest.raises(propfan.Error, match="input 'past' is missing"):
        context.run({"token": tokens[0]})
    context.bind("past", np.empty((0, 4), np.float32))
    for _ in range(2):
        for token, total in zip(tokens, tokens.cumsum(0), strict=True):
            assert_close(context.run({"token": token}), {"y": total + bias})
        context.reset()
    assert_close(context.run({"token": tokens[0], "past": tokens[1]})["y"], tokens[:2].sum(0) + bias)
    assert_close(context.run({"token": tokens[2]})["y"], tokens[:3].sum(0) + bias)


def test_carried_state_is_not_the_callers_memory(device):
    model = parse_model(
        "g (float[2] x, float[2] a, float[2] b) => (float[2] y, float[2] next_a, float[2] next_b) {"
        " s = Add(a, b)  y = Add(s, x)  next_a = Identity(x)  next_b = Identity(y) }"
    )
    context = propfan.build(model, device=device).make_context()
    context.carry("next_a", "a")
    context.carry("next_b", "b")
    x, y = np.float32([1, 2]), np.empty(2, np.float32)
    context.run({"x": x, "a": 0 * x, "b": 0 * x})["y"][:] = 50
    x[:] = 10
    context.enqueue({"x": x}, {"y": y})
    context.wait()
    assert y.tolist() == [12, 14]
    x[:], y[:] = 0, 0
    assert context.run({"x": x})["y"].tolist() == [22, 24]


def test_a_carry_that_cannot_work_is_refused():
    context = propfan.build(DECODER, device="reference").make_context()
    with pytest.raises(propfan.Error, match="cannot be carried to input 'bias'"):
        context.carry("present", "bias")
    with pytest.raises(propfan.Error, match="no output named 'past'"):
        context.carry("past", "present")
    with pytest.raises(propfan.Error, match=r"input 'bias' must be float32 of shape \[4\]"):
        context.bind("bias", random_array(5))


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_engines_share_the_callers_scratch(device):
    inputs = dict(np.load(DATA / "tiny_resnet.3.inputs.npz"))
    engines = [propfan.build(DATA / f"tiny_resnet.{name}.onnx", device=device) for name in ("dynamo", "torchscript")]
    size = max(engine.scratch_bytes({name: array.shape for name, array in inputs.items()}) for engine in engines)
    memory = np.zeros(size + 256, np.uint8)
    for engine in engines:
        context = engine.make_context()
        context.set_scratch(-(-memory.ctypes.data // 256) * 256, size)
        assert_close(context.run(inputs), dict(np.load(DATA / "tiny_resnet.3.outputs.npz")))
    assert memory.any()


def test_each_iteration_draws_its_own_random_numbers(device):
    model = parse_model(
        """g (int64 n) => (float[N, 8] y) {
            y = Loop(n, "") <body = b (int64 i, bool c) => (bool d, float[8] r) {
                d = Identity(c)
                r = RandomUniform<shape = [8]>()
            }>
        }"""
    )
    assert len(np.unique(propfan.build(model, device=device).run({"n": 5})["y"], axis=0)) == 5


def test_the_profile_counts_calls_and_names_the_nodes(device):
    model = parse_model(
        """g (int64 n, float[4, 4] x) => (float[4, 4] y) {
            [before] start = Exp(x)
            y = Loop(n, , start) <body = b (int64 i, bool c, float[4, 4] v) => (bool d, float[4, 4] w) {
                d = Identity(c)
                [inside] w = MatMul(v, x)
            }>
        }"""
    )
    engine = propfan.build(model, device=device)
    times = engine.make_context().profile({"n": 3, "x": random_array(4, 4)}, runs=3)
    assert [(time.layer.sources, time.calls) for time in times] == [(("before",), 1), (("inside",), 3)]
    assert all(time.milliseconds > 0 and time.layer in engine.layers for time in times)


@pytest.mark.parametrize("other", [None, "reference"])
def test_a_cloned_context_goes_on_from_the_same_state(device, other):
    model = parse_model(
        "g (float[n] x, float[n] step, float[m] past) => (y, present) "
        "{ a = Add(x, step) present = Concat<axis = 0>(past, a) y = ReduceSum(present) }"
    )
    engine = propfan.build(model, device=device)
    context = engine.make_context()
    context.bind("step", np.float32([10]))
    context.bind("past", np.float32([]))
    context.carry("present", "past")
    assert context.run({"x": np.float32([1])})["y"] == 11
    clone = context.clone(other)
    assert [each.run({"x": np.float32([2])})["y"] for each in (context, context, clone)] == [23, 35, 23]
    clone.reset()
    assert clone.run({"x": np.float32([5])}) == {"y": 15}
    assert engine.clone("reference").device == "reference"
    assert engine.clone("reference").inputs == engine.inputs
