"""InstanceNorm and GroupNorm stay channels-last, in every spelling, and are accurate at any size."""

import numpy as np
import pytest

import propfan
from support import oracle, parse_model, random_array, relative_error
from support.emulator import use_device

pytestmark = pytest.mark.parametrize("device", ["cpu", "emulator", "cuda"])

SPELLINGS = {
    "operator": "b = GroupNormalization<num_groups = GROUPS>(a, gain, bias)",
    "instance": "b = InstanceNormalization(a, gain, bias)",
    "pytorch": """r = Reshape(a, split)  i = InstanceNormalization(r, ones, zeros)  size = Shape(a)
      s = Reshape(i, size)  m = Mul(s, gains)  b = Add(m, biases)""",
    "by group": """r = Reshape(a, split)  i = InstanceNormalization(r, group_gain, group_bias)  size = Shape(a)
      b = Reshape(i, size)""",
    "spelled out": """r = Reshape(a, split)  mean = ReduceMean(r, last)  d = Sub(r, mean)  q = Mul(d, d)
      variance = ReduceMean(q, last)  e = Add(variance, epsilon)  root = Sqrt(e)  i = Div(d, root)  size = Shape(a)
      s = Reshape(i, size)  m = Mul(s, gains)  b = Add(m, biases)""",
}


class Case:
    """A channels-last input, transposed for the norm and back after a leaky ReLU, as between two convolutions."""

    def __init__(self, spelling, shape, groups, dtype=np.float32):
        rank, channels = len(shape), shape[-1]
        self.groups, self.gain, self.bias = groups, random_array(channels), random_array(channels)
        constants = {"split": [0, groups, -1], "last": [-1], "epsilon": np.float32(1e-5)}
        constants |= {"ones": np.ones(groups, np.float32), "zeros": np.zeros(groups, np.float32)}
        constants |= {"group_gain": self.gain[:groups], "group_bias": self.bias[:groups]}
        if spelling == "by group":
            self.gain, self.bias = (np.repeat(v[:groups], channels // groups) for v in (self.gain, self.bias))
        along = (channels,) + (1,) * (rank - 2)
        constants |= {"gain": self.gain, "gains": self.gain.reshape(along)}
        constants |= {"bias": self.bias, "biases": self.bias.reshape(along)}
        body = SPELLINGS[spelling].replace("GROUPS", str(groups))
        port = f"{'float16' if dtype == np.float16 else 'float'}[{', '.join(map(str, shape))}]"
        graph = f"""g ({port} x) => ({port} y) {{
          a = Transpose<perm = {[0, rank - 1, *range(1, rank - 1)]}>(x)  {body}
          c = LeakyRelu<alpha = 0.25>(b)  y = Transpose<perm = {[0, *range(2, rank), 1]}>(c)
        }}"""
        used = {name: np.asarray(value) for name, value in constants.items() if name in body}
        self.model = parse_model(graph, {k: v.astype(dtype) if v.dtype.kind == "f" else v for k, v in used.items()})

    def expected(self, x):
        parts = x.astype(np.float64).reshape(len(x), -1, self.groups, x.shape[-1] // self.groups)
        parts = (parts - parts.mean((1, 3), keepdims=True)) / np.sqrt(parts.var((1, 3), keepdims=True) + 1e-5)
        y = parts.reshape(x.shape) * self.gain + self.bias
        return np.where(y < 0, y / 4, y)

    def check(self, device, inputs, tolerance=2e-6):
        """The engine is built for the first of the inputs, and must be one norm; on the CPU, its two sweeps."""
        with use_device(device) as name:
            engine = propfan.build(self.model, device=name, shapes={"x": inputs[0].shape})
            widening = ["element"] if inputs[0].dtype == np.float16 else []
            assert forms(engine) == ([*widening, "moments", "element"] if device == "cpu" else ["norm"])
            for x in inputs:
                y = engine.run({"x": x})["y"]
                assert relative_error(y, self.expected(x)) < tolerance, x.shape
                np.testing.assert_array_equal(engine.run({"x": x})["y"], y)
        return engine


def forms(engine):
    return [layer.detail.split("[")[0].split()[0] for layer in engine.layers]


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("space", [["t"], ["h", "w"], ["d", "h", "w"]], ids=len)
def test_every_spelling_runs_without_a_transpose(device, spelling, space):
    case = Case(spelling, ["n", *space, 24], 24 if spelling == "instance" else 4)
    sizes = [(2, 5, 6, 7), (1, 3, 1, 9), (3, 2, 11, 4)]
    engine = case.check(device, [random_array(n, *rest[-len(space) :], 24) for n, *rest in sizes])
    assert not any("Transpose" in layer.detail for layer in engine.layers)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(
    ("shape", "groups"),
    [
        ((2, 8, 8, 1280), 32),
        ((2, 32, 32, 320), 32),
        ((1, 64, 63, 320), 32),
        ((3, 7, 7, 3), 3),
        ((2, 37, 1, 21), 3),
        ((1, 150, 131, 30), 2),
        ((2, 19, 5, 248), 248),
        ((2, 56, 56, 64), 1),
        ((1, 3, 5, 4096), 2),
        ((1, 9, 9, 1022), 2),
        ((70, 14, 14, 128), 32),
    ],
    ids=str,
)
def test_awkward_and_real_sizes(device, shape, groups, dtype):
    case = Case("pytorch", shape, groups, dtype)
    case.check(device, [random_array(*shape, dtype=dtype)], 2e-6 if dtype == np.float32 else 1e-3)


@pytest.mark.parametrize("first", [0, 2])
def test_one_engine_serves_sizes_that_need_one_two_and_three_kernels(device, first):
    inputs = [random_array(*shape, 32) for shape in [(2, 6, 5), (2, 90, 81), (1, 190, 170), (1, 1, 2)]]
    Case("instance", ["n", "h", "w", 32], 32).check(device, inputs[first:] + inputs[:first], 1e-5)


@pytest.mark.parametrize("side", [20, 200])
@pytest.mark.parametrize("groups", [2, 16])
def test_a_mean_far_above_the_deviation(device, side, groups):
    """A corner that zero padding has lowered must not spoil the sums either, as it would if all were shifted by it."""
    x = random_array(2, side, side, 16) + 3000
    x[1, 0, 0] = 0
    Case("operator", x.shape, groups).check(device, [x], 5e-4)


def test_what_is_not_finite_stays_in_its_group(device):
    case = Case("operator", [2, 120, 120, 16], 4)
    x = random_array(2, 120, 120, 16)
    x[0, -1, -1, 5], x[1, 0, 0, 15] = np.inf, np.nan
    with use_device(device) as name, np.errstate(invalid="ignore"):
        y = propfan.build(case.model, device=name).run({"x": x})["y"]
        np.testing.assert_allclose(y, case.expected(x), rtol=1e-4, atol=1e-5)


def test_an_operand_in_another_layout_is_transposed_once_before_the_norm(device):
    graph = """g (float[n, 32, 1024] x, float[n, 1024, 32] r) => (float[n, 32, 1024] y) {
      t = Transpose<perm = [0, 2, 1]>(r)  s = Add(x, t)  y = LayerNormalization<axis = 1>(s, gain)
    }"""
    model = parse_model(graph, {"gain": random_array(32, 1024)})
    inputs = {"x": random_array(2, 32, 1024), "r": random_array(2, 1024, 32)}
    with use_device(device) as name:
        engine = propfan.build(model, device=name)
        assert relative_error(engine.run(inputs)["y"], oracle(model, inputs)["y"]) < 1e-5
    if device != "cpu":
        (norm,) = (layer.detail for layer in engine.layers if "Norm" in layer.detail)
        assert "Transpose" not in norm
