"""Layers that compute sizes from sizes cost what they are, however many there are."""

import re

import numpy as np
import pytest

import propfan
from support import assert_close, make_model, node, oracle, parse_model, random_array

INTEGERS = {"zero": [0], "one": [1], "two": [2], "five": [5], "back": [-2], "end": [2**63 - 1], "rest": [-1]}

# Each makes @b of @a, which have the shape [rows, length]. `other` is a second input.
BLOCKS = {
    "cropped residual": """@p = Slice(@a, two, end, one)  @q = Slice(@a, zero, back, one)  @t = Tanh(@q)
        @b = Add(@p, @t)""",
    "roll": """@p = Slice(@a, two, end, one)  @q = Slice(@a, zero, two, one)  @r = Concat<axis = 1>(@p, @q)
        @t = Sigmoid(@r)  @b = Add(@a, @t)""",
    "windows": """@n = Shape<start = 1>(@a)  @m = Mod(@n, five)  @d = Sub(five, @m)  @e = Mod(@d, five)
        @pads = Concat<axis = 0>(zero, zero, zero, @e)  @p = Pad(@a, @pads)  @whole = Shape(@p)
        @s = Concat<axis = 0>(zero, rest, five)  @w = Reshape(@p, @s)  @x = Softmax(@w)  @u = Reshape(@x, @whole)
        @c = Slice(@u, zero, @n, one)  @b = Add(@a, @c)""",
    "trimmed to another": """@n = Shape<start = 1>(other)  @p = Slice(@a, zero, @n, one)  @m = Shape<start = 1>(@p)
        @q = Slice(other, zero, @m, one)  @t = Sigmoid(@p)  @b = Add(@t, @q)""",
    "down and up": """@n = Shape<start = 1>(@a)  @h = Slice(@a, zero, end, one, two)  @u = Concat<axis = 1>(@h, @h)
        @c = Slice(@u, zero, @n, one)  @t = Sigmoid(@c)  @b = Add(@a, @t)""",
}


def stack_of(block, count):
    layers = (
        BLOCKS[block].replace("@a", f"x{i}").replace("@b", f"x{i + 1}").replace("@", f"t{i}") for i in range(count)
    )
    ports = f"(float[2, n] x0, float[2, m] other) => (float[2, k] x{count})"
    return parse_model(f"g {ports} {{ {'  '.join(layers)} }}", INTEGERS)


@pytest.mark.parametrize("block", BLOCKS)
def test_a_deep_stack_is_right_when_built_and_when_loaded(device, block):
    model = stack_of(block, 40)
    built = propfan.build(model, device=device, dims={"n": 200, "m": 200})
    loaded = propfan.load(built.to_bytes(), device=device)
    for n, m in [(200, 200), (103, 150), (151, 97)]:
        inputs = {"x0": random_array(2, n), "other": random_array(2, m)}
        assert_close(built.run(inputs), oracle(model, inputs), 1e-3, 1e-3)
        assert_close(loaded.run(inputs), oracle(model, inputs), 1e-3, 1e-3)


@pytest.mark.parametrize("block", BLOCKS)
def test_an_engine_file_grows_in_step_with_the_model(block):
    short, long = (len(propfan.build(stack_of(block, count), device="none").to_bytes()) for count in (50, 200))
    assert long < 5 * short


def test_an_error_deep_in_a_stack_is_short():
    model = stack_of("cropped residual", 40)
    model.graph.node.append(node("Add", "x40 other", "y"))
    model.graph.output[0].name = "y"
    with pytest.raises(propfan.Error) as caught:
        propfan.build(model, device="cpu").run({"x0": random_array(2, 100), "other": random_array(2, 7)})
    assert len(str(caught.value)) < 300 and {"20", "7"} <= set(re.findall(r"\d+", str(caught.value)))


def test_hundreds_of_inputs_that_may_broadcast(device):
    names = [f"x{i}" for i in range(300)]
    model = make_model([node("Sum", names, ["y"])], {name: (np.float32, [None, 2]) for name in names}, ["y"])
    engine = propfan.build(model, device=device)
    inputs = {name: random_array(3 if i % 7 == 6 else 1, 2) for i, name in enumerate(names)}
    assert_close(engine.run(inputs)["y"], sum(inputs.values()), 1e-4, 1e-4)
    with pytest.raises(propfan.Error, match="broadcast"):
        engine.run(inputs | {"x200": random_array(4, 2)})


FLOATS = {"f1": 1, "f2": 2, "f3": 3, "f7": 7, "f320": 320, "half": 0.5, "tenth": 0.1, "more": 1.5, "f0": 0}
# Each makes `r` of `h` and `w`, which are sizes as float32; and whether the build finds its formula.
IN_FLOATS = [
    (
        "q = Div(h, f2)  c = Ceil(q)  d = Sub(c, f1)  m = Mul(d, f2)  s = Add(m, f3)  p = Sub(s, h)  r = Max(p, f0)",
        True,
    ),
    ("d = Sub(h, f7)  q = Div(d, f320)  s = Add(q, f1)  c = Ceil(s)  r = Mul(c, f320)", True),
    ("q = Div(h, f7)  c = Ceil(q)  m = Mul(c, f7)  a = Mul(m, w)  d = Div(a, f7)  r = Div(d, w)", True),
    ("r = Mul(h, more)", True),
    ("q = Div(h, w)  r = Floor(q)", True),
    ("m = Mul(h, half)  n = Neg(w)  s = Sub(m, n)  r = Ceil(s)", True),
    ("r = Identity(h)", True),
    ("r = Mul(h, tenth)", False),
    ("q = Div(h, f3)  r = Mul(q, f3)", False),
    ("q = Div(h, f7)  p = Div(w, f3)  s = Add(q, p)  r = Ceil(s)", False),
]


@pytest.mark.parametrize(("steps", "is_found"), IN_FLOATS)
def test_sizes_that_are_computed_in_floats(device, steps, is_found):
    body = f"""s0 = Shape<end = 2>(x)  s1 = Cast<to = 1>(s0)  h, w = Split<num_outputs = 2>(s1)  {steps}
        both = Concat<axis = 0>(r, f0)  size = Cast<to = 7>(both)  y = ConstantOfShape(size)"""
    constants = {name: np.float32([number]) for name, number in FLOATS.items()}
    model = parse_model(f"g (float[m, n, 0] x) => (float[k, 0] y) {{ {body} }}", constants)
    engine = propfan.build(model, device=device)
    if device != "reference":  # which is not specialised
        assert ("ReadDims" not in [layer.kind for layer in engine.layers]) == is_found
    # Beyond 2^24, float32 rounds the sizes themselves.
    for m in (*range(7, 50), 327, 2**22 - 1, 2**22, 2**24 - 1, 2**24 + 1, 2**24 + 3, 10**9 + 7):
        inputs = {"x": np.zeros((m, 1 + m % 11, 0), np.float32)}
        assert engine.run(inputs)["y"].shape == oracle(model, inputs)["y"].shape
