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
