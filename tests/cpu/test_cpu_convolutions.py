"""Each of the CPU's ways to convolve floats, against the reference device."""

import numpy as np
import pytest

from support import make_model, node, parse_model, random_array
from support.cpu_kernels import compare, compare_node, conv_model, kinds

pytestmark = pytest.mark.usefixtures("instruction_set")


@pytest.mark.parametrize("constant", [True, False])
@pytest.mark.parametrize(
    ("x", "weights", "attributes"),
    [
        ((2, 3, 23, 19), (20, 3, 7, 7), {"strides": [2, 2], "pads": [3, 3, 3, 3]}),
        ((1, 70, 9, 7), (67, 70, 3, 3), {"strides": [2, 1], "pads": [0, 1, 2, 0]}),
        ((3, 17, 5, 6), (5, 17, 1, 1), {"strides": [2, 2]}),
        ((1, 12, 8, 9), (18, 4, 2, 3), {"group": 3, "dilations": [3, 2], "pads": [4, 0, 1, 5]}),
        ((1, 4, 6, 6), (76, 1, 3, 3), {"group": 4}),
        ((2, 5, 300), (33, 5, 4), {"pads": [2, 1]}),
        ((2, 33, 31, 30), (13, 33, 3, 3), {"pads": [1, 2, 4, 0]}),
        ((1, 40, 2, 1), (15, 40, 8, 8), {"pads": [4, 4, 4, 4]}),
        (
            (2, 35, 7, 5, 6),
            (9, 35, 3, 2, 3),
            {"pads": [1, 0, 1, 0, 1, 2], "strides": [1, 2, 1], "dilations": [1, 1, 2]},
        ),
        ((1, 72, 29, 27), (72, 24, 3, 3), {"pads": [1, 1, 1, 1], "strides": [2, 2], "group": 3}),
        ((1, 700, 11), (8, 700, 5), {"pads": [2, 2]}),
        ((1, 3, 5, 4, 6), (7, 3, 2, 3, 2), {"pads": [1, 0, 1, 0, 1, 1]}),
    ],
)
def test_direct_convolution(x, weights, attributes, constant):
    tactic = None if constant and "group" in attributes else "direct"
    compare(*conv_model(random_array(*x), random_array(*weights), constant=constant, **attributes), tactic=tactic)


@pytest.mark.parametrize("activation", ["Relu", "Gelu"])
@pytest.mark.parametrize(
    ("x", "weights", "attributes"),
    [
        ((2, 24, 17, 19), (32, 3, 3, 3), {"group": 8, "pads": [1, 1, 1, 1]}),
        ((1, 6, 9, 9), (9, 2, 2, 3), {"group": 3, "strides": [3, 2], "dilations": [2, 1], "pads": [5, 0, 1, 4]}),
        ((3, 8, 50), (12, 2, 5), {"group": 4, "strides": [2]}),
    ],
)
def test_convolution_with_uneven_narrow_groups(x, weights, attributes, activation):
    compare(*conv_model(random_array(*x), random_array(*weights), activation, **attributes), tactic="onednn")


@pytest.mark.parametrize("constant", [True, False])
@pytest.mark.parametrize(("group", "groups"), [(2, 3), (2, 41), (4, 9), (8, 21), (16, 5)])
@pytest.mark.parametrize(
    ("size", "kernel", "attributes"),
    [
        ((5, 27), (3, 3), {"pads": [1, 1, 1, 1]}),
        ((6, 40), (3, 3), {"pads": [4, 2, 0, 3], "strides": [2, 2]}),
        ((7, 21), (2, 4), {"pads": [1, 3, 1, 0], "dilations": [2, 3]}),
        ((50,), (5,), {"pads": [4, 0]}),
    ],
)
def test_narrow_groups(instruction_set, size, kernel, attributes, group, groups, constant):
    """A NaN stays in its group."""
    x, weights = random_array(2, group * groups, *size), random_array(group * groups, group, *kernel)
    x[1, group + 1, ..., 9] = np.nan
    fits = group <= {"baseline": 4, "avx2": 8, "avx512": 16}[instruction_set]
    model = conv_model(x, weights, "Gelu", constant, group=groups, **attributes)
    compare(*model, tactic="narrow groups" if fits else None)


@pytest.mark.parametrize("stride", [1, 2])
def test_depthwise_convolution_of_a_large_image(stride):
    x, weights = random_array(1, 40, 83, 85), random_array(40, 1, 3, 3)
    compare(*conv_model(x, weights, group=40, pads=[1] * 4, strides=[stride] * 2), tactic="depthwise")


@pytest.mark.parametrize("channels", [3, 16, 37])
@pytest.mark.parametrize(
    ("kernel", "stride", "dilation", "width"),
    [(3, 1, 1, 27), (3, 2, 1, 40), (5, 1, 1, 2), (5, 2, 1, 39), (7, 1, 1, 25), (3, 1, 4, 9), (4, 3, 1, 30)],
)
def test_depthwise_convolution(channels, kernel, stride, dilation, width):
    attributes = {"group": channels, "strides": [stride] * 2, "dilations": [dilation] * 2, "pads": [4, 2, 9, 3]}
    x, weights = random_array(2, channels, 5, width), random_array(channels, 1, kernel, kernel)
    compare(
        *conv_model(x, weights, "Gelu" if kernel == 3 else "Relu", channels != 16, **attributes), tactic="depthwise"
    )


@pytest.mark.parametrize(("channels", "activation"), [(3, "Relu"), (16, "Gelu"), (37, "Gelu")])
@pytest.mark.parametrize(
    ("size", "kernel", "dilations", "pads"),
    [
        ((7, 7), (9, 9), [1, 1], [4, 4, 4, 4]),
        ((5, 30), (3, 13), [3, 2], [9, 0, 11, 3]),
        ((70, 64), (2, 8), [1, 1], [0, 20, 0, 0]),
        ((33,), (31,), [1], [30, 0]),
    ],
)
def test_depthwise_convolution_with_a_large_window(channels, activation, size, kernel, dilations, pads):
    x, weights = random_array(2, channels, *size), random_array(channels, 1, *kernel)
    model = conv_model(x, weights, activation, True, group=channels, dilations=dilations, pads=pads)
    compare(*model, tactic="depthwise planes")


def test_depthwise_convolution_in_one_dimension():
    compare(*conv_model(random_array(2, 20, 33), random_array(20, 1, 5), group=20, pads=[4, 0]), tactic="depthwise")


@pytest.mark.parametrize(("tactic", "typical"), [("winograd 2x2", 8), ("winograd 4x4", 64)])
@pytest.mark.parametrize(("inputs", "outputs", "pads"), [(16, 16, [1, 1, 1, 1]), (19, 70, [0, 2, 1, 0])])
def test_winograd_convolution(tactic, typical, inputs, outputs, pads):
    nodes = [node("Conv", "x w b", "p", pads=pads), node("Gelu" if inputs == 16 else "Relu", "p", "y")]
    constants = {"w": random_array(outputs, inputs, 3, 3), "b": random_array(outputs)}
    model = make_model(nodes, {"x": (np.float32, ["n", inputs, "h", "w"])}, ["y"], constants)
    runs = [{"x": random_array(n, inputs, h, w)} for n, h, w in [(1, 2, 1), (2, 7, 9), (1, 12, 8), (3, 41, 45)]]
    compare(model, *runs, tactic=tactic, tolerance=5e-6, dims={"h": typical, "w": typical})


@pytest.mark.parametrize(
    ("tactic", "kernel", "attributes"),
    [
        ("winograd 1x6", (3,), {"dilations": [5], "pads": [5, 5]}),
        ("winograd 1x7", (2,), {"pads": [1, 0]}),
        ("winograd 1x4", (5,), {"pads": [9, 0], "group": 2}),
        ("winograd 1x5", (7,), {"dilations": [3], "pads": [9, 9]}),
        ("winograd 1x5", (11,), {"pads": [5, 5]}),
        ("winograd 1x5", (8,), {"strides": [2], "dilations": [3], "pads": [11, 10]}),
        ("winograd 1x4", (20,), {"strides": [4], "dilations": [6], "pads": [60, 60]}),
        ("winograd 1x5", (7, 1), {"pads": [3, 0, 3, 0]}),
        ("winograd 1x6", (3, 3), {"strides": [1, 2], "pads": [1, 1, 1, 1]}),
        ("winograd 4x4", (3, 3), {"dilations": [2, 3], "pads": [2, 5, 4, 1], "group": 2}),
        ("winograd 4x4", (5, 6), {"pads": [2, 3, 2, 2]}),
        ("winograd 4x4", (3, 3, 3), {"strides": [2, 1, 1], "pads": [1] * 6}),
        ("winograd 1x6", (3, 1, 1), {"pads": [1, 0, 0, 1, 0, 0]}),
    ],
)
def test_winograd_with_any_window(tactic, kernel, attributes):
    rank, groups = len(kernel), attributes.get("group", 1)
    nodes = [node("Conv", "x w b", "p", **attributes), node("LeakyRelu", "p", "y")]
    constants = {"w": random_array(21 * groups, 17, *kernel), "b": random_array(21 * groups)}
    axes = ["a", "c", "d"][:rank]
    model = make_model(nodes, {"x": (np.float32, ["n", 17 * groups, *axes])}, ["y"], constants)
    largest = {1: (1013,), 2: (41, 38), 3: (9, 13, 10)}[rank]
    runs = [
        {"x": random_array(n, 17 * groups, *size)} for n, size in [(1, (1,) * rank), (3, (7,) * rank), (2, largest)]
    ]
    compare(model, *runs, tactic=tactic, tolerance=1e-5, dims=dict.fromkeys(axes, 840))


def test_layers_that_share_weights_may_cut_them_differently():
    body = "a = Conv(x, w)  b = Conv<strides = [2]>(x, w)  y = Concat<axis = 2>(a, b)"
    model = parse_model(f"g (float[1, 16, 900] x) => (float[1, 16, n] y) {{ {body} }}", {"w": random_array(16, 16, 8)})
    engine = compare(model, {"x": random_array(1, 16, 900)})
    assert [layer.tactic for layer in engine.layers if layer.kind == "Conv"] == ["winograd 1x5"] * 2


def test_winograd_convolution_with_residual():
    compare(*conv_model(random_array(1, 21, 30, 31), random_array(21, 21, 3, 3), pads=[1] * 4), tactic="winograd 4x4")


@pytest.mark.parametrize(
    ("x", "weights", "attributes"),
    [
        ((2, 5, 7, 6), (5, 9, 2, 2), {"strides": [2, 2]}),
        ((1, 6, 5, 4), (6, 4, 5, 3), {"strides": [2, 3], "pads": [2, 0, 1, 1], "output_padding": [1, 2], "group": 2}),
        ((1, 3, 9), (3, 2, 2), {"strides": [4], "output_padding": [3]}),
        ((1, 2, 3, 2, 3), (2, 3, 4, 3, 1), {"strides": [2, 1, 2], "pads": [1, 1, 0, 1, 1, 0]}),
    ],
)
def test_transposed_convolution(x, weights, attributes):
    compare_node("ConvTranspose", {"x": random_array(*x)}, {"w": random_array(*weights)}, "direct", **attributes)


@pytest.mark.parametrize(
    ("channels", "groups", "window", "dilation", "size", "tactic"),
    [
        (24, 1, 1, 1, (3, 19, 23), "direct"),
        (24, 1, 3, 6, (2, 7, 9), "direct"),
        (72, 2, 1, 1, (3, 19, 23), "direct"),
        (72, 2, 3, 1, (3, 19, 23), "winograd 4x4"),
        (208, 13, 3, 1, (1, 19, 23), "winograd 4x4"),
        (234, 13, 3, 1, (1, 19, 23), "winograd 4x4"),
        (24, 1, 3, 3, (2, 47, 46), "winograd 4x4"),
        (24, 1, 5, 1, (2, 17, 31), "winograd 1x4"),
        (16, 1, 7, 5, (1, 33, 148), "winograd 1x5"),
        (24, 1, 3, 1, (3, 37, 41), "winograd 4x4"),
        (200, 1, 3, 1, (1, 13, 18), "winograd 4x4"),
        (200, 1, 3, 1, (1, 9, 6), "winograd 2x2"),
        (24, 8, 3, 1, (2, 7, 9), "onednn"),
        (24, 6, 3, 1, (2, 7, 9), "narrow groups"),
        (24, 24, 3, 1, (2, 7, 9), "depthwise"),
    ],
)
def test_each_conv_tactic_runs_the_rest_of_an_epilogue(
    instruction_set, channels, groups, window, dilation, size, tactic
):
    if instruction_set == "avx512" and groups > 1 and channels == 16 * groups:
        tactic = "narrow groups"  # a group fits one vector
    pads = [window // 2 * dilation] * 4
    body = f"""i = Transpose<perm = [0, 3, 1, 2]>(x)
        p = Conv<pads = {pads}, dilations = {[dilation] * 2}, group = {groups}>(i, w, b)
        h = PRelu(p, slope)  o = Add(h, i)  y = Transpose<perm = [0, 2, 3, 1]>(o)"""
    constants = {"w": random_array(channels, channels // groups, window, window), "b": random_array(channels)}
    model = parse_model(
        f"g (float[n, a, c, {channels}] x) => (float[n, a, c, {channels}] y) {{ {body} }}",
        constants | {"slope": random_array(channels, 1, 1)},
    )
    runs = [{"x": random_array(*sizes, channels)} for sizes in (size, (1, 1, 2))]
    assert kinds(compare(model, *runs, tactic=tactic, shapes={"x": (*size, channels)})) == ["Conv"]
