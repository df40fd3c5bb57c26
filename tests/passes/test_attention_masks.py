"""The GPU's attention with masks, biases, caps and head sizes as models write them."""

import numpy as np
import pytest

import propfan
from support import oracle, parse_model, random_array, relative_error
from support.emulator import use_device

LOWEST = np.finfo(np.float32).min
KERNELS = pytest.mark.parametrize(("device", "tactic"), [("emulator", ""), ("cuda", "hopper"), ("cuda", "flash")])


def attention(depth, between, ports="", constants=None):
    operands = f"float[b, 3, m, {depth}] q, float[b, 3, {depth}, n] k, float[b, 3, n, {depth}] v{ports}"
    body = f"r = MatMul(q, k)  s = Mul(r, scale)  {between}  p = Softmax(t)  y = MatMul(p, v)"
    constants = {"scale": np.float32(depth**-0.5)} | (constants or {})
    return parse_model(f"g ({operands}) => (float[b, 3, m, {depth}] y) {{ {body} }}", constants)


def with_lengths(model, queries, keys):
    for port in (*model.graph.input, *model.graph.output):
        for axis in port.type.tensor_type.shape.dim:
            if axis.dim_param in ("m", "n"):
                axis.dim_value = queries if axis.dim_param == "m" else keys
    return model


def operands(depth, batch, queries, keys):
    shapes = {"q": (queries, depth), "k": (depth, keys), "v": (keys, depth)}
    return {name: random_array(batch, 3, *shape) for name, shape in shapes.items()}


@pytest.fixture
def check(device, tactic, monkeypatch):
    """Tunes for the first sample, and returns the details of the Attention layers."""
    monkeypatch.setenv("PROPFAN_CUDA_TACTIC", tactic)
    monkeypatch.setenv("PROPFAN_CUDA_CHECK", "1")

    def run(model, samples, precision="fp16"):
        with use_device(device) as name:
            shapes = {name: x.shape for name, x in samples[0].items()}
            engine = propfan.build(model, device=name, precision=precision, shapes=shapes)
            for i, sample in enumerate(samples):
                error = relative_error(engine.run(sample)["y"], oracle(model, sample)["y"])
                assert error < (3e-3 if precision == "fp16" else 1e-5), f"sample {i}"
            assert "MatMul" not in [layer.kind for layer in engine.layers]
            return [layer.detail for layer in engine.layers if layer.kind == "Attention"]

    return run


def patterns(queries, keys):
    """Which keys are seen, for a batch of two."""
    query, key = np.arange(queries)[:, None] + keys - queries, np.arange(keys)
    lengths = np.array([keys, keys // 3 + 1])[:, None, None]
    yield np.ones((queries, keys), bool)
    yield key <= query
    yield abs(key - query) <= 70
    yield (key <= query) & (key >= keys - lengths)  # padded on the left, so that some queries see nothing
    yield key < lengths
    yield (abs(key - query) <= 9) | (key < 2)
    yield key // 50 == query // 50
    yield (key + query) % 3 != 0


@KERNELS
@pytest.mark.parametrize("by_query", [True, False])
@pytest.mark.parametrize("length", [90, 531])
def test_any_pattern_of_hidden_keys(device, check, by_query, length):
    if device == "emulator":
        length //= 4
    model = attention(64, "t = Add(s, mask)", f", float[b, 1, {'m' if by_query else 1}, n] mask")
    samples = []
    for queries, keys in ((length, length), (3, length + 11)):
        for seen in patterns(queries, keys):
            seen = np.broadcast_to(seen, (2, queries, keys))[:, None, slice(None) if by_query else [-1]]
            # Beside the plain mask, one that also adds to what it shows, and one that hides only nearly.
            for shown, hidden in ((0, LOWEST), (random_array(*seen.shape), LOWEST), (0, -6)):
                mask = np.where(seen, shown, hidden).astype(np.float32)
                samples.append(operands(64, 2, queries, keys) | {"mask": mask})
    check(model, samples)


@KERNELS
def test_padding_under_a_causal_mask_of_infinities(check):
    between = """size = Shape<start = 2>(s)  ones = ConstantOfShape<value = float[1] {1}>(size)
        lower = Trilu<upper = 0>(ones)  seen = Cast<to = 9>(lower)  causal = Where(seen, zero, hidden)
        u = Add(s, causal)  t = Add(u, mask)"""
    constants = {"zero": np.float32(0), "hidden": np.float32(-np.inf)}
    model = attention(32, between, ", float[b, 1, 1, n] mask", constants)
    key = np.arange(300)
    mask = np.where([key >= 140, key < 100], 0, LOWEST).astype(np.float32)[:, None, None]
    check(model, [operands(32, 2, 300, 300) | {"mask": mask}])


@KERNELS
@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_a_bias_that_is_a_sum_of_small_tables_is_not_stored(check, precision):
    between = "sum = Add(rows, columns)  size = Shape(s)  bias = Reshape(sum, size)  t = Add(s, bias)"
    model = attention(40, between, ", float[b, 3, m, h, 1] rows, float[b, 3, m, 1, w] columns")
    samples = [
        operands(40, 2, m, h * w) | {"rows": random_array(2, 3, m, h, 1), "columns": random_array(2, 3, m, 1, w)}
        for m, h, w in ((70, 14, 14), (5, 3, 7), (131, 1, 1))
    ]
    (detail,) = check(model, samples, precision)
    assert "+ [" in detail


@KERNELS
@pytest.mark.parametrize(("queries", "keys"), [(49, 49), (64, 64), (5, 130), (197, 7)])
@pytest.mark.parametrize("between", ["t = Add(s, table)", "u = Add(s, table)  t = Add(u, padding)"])
def test_a_constant_bias_is_read_in_tiles(check, between, queries, keys):
    model = attention(32, between, ", float[b, 1, 1, n] padding", {"table": random_array(3, queries, keys)})
    samples = [operands(32, b, queries, keys) | {"padding": random_array(b, 1, 1, keys)} for b in (2, 1)]
    (detail,) = check(with_lengths(model, queries, keys), samples)
    assert "Transpose" in detail


@KERNELS
@pytest.mark.parametrize("between", ["mask = Where(seen, zero, low)  t = Add(s, mask)", "t = Where(seen, s, low)"])
@pytest.mark.parametrize(("shape", "hides"), [((150, 1), False), ((150, 131), False), ((150, 131), True)])
def test_a_constant_mask_that_hides_nothing_is_dropped(check, between, shape, hides):
    seen = np.ones(shape, bool)
    seen[-1, -1] = not hides
    model = attention(40, between, constants={"seen": seen, "zero": np.float32(0), "low": LOWEST})
    (detail,) = check(with_lengths(model, 150, 131), [operands(40, 2, 150, 131)])
    assert ("mask" in detail) == hides


@KERNELS
@pytest.mark.parametrize("source", ["Identity", "Sin"])
def test_a_bias_that_layers_share_is_read_in_tiles(check, source):
    between = f"""table = {source}(given)  first = Add(s, table)  weights = Softmax(first)  next = MatMul(weights, v)
        again = MatMul(next, k)  scaled = Mul(again, scale)  t = Add(scaled, table)"""
    samples = [
        operands(32, b, m, n) | {"given": random_array(1, 3, m, n)} for b, m, n in ((2, 70, 131), (1, 1, 8), (3, 16, 1))
    ]
    details = check(attention(32, between, ", float[1, 3, m, n] given"), samples)
    assert ["Transpose" in detail for detail in details] == [True, True]


@KERNELS
@pytest.mark.parametrize(
    "between",
    [
        "u = Add(s, mask)  top = ReduceMax(u, last)  t = Sub(u, top)",
        "u = Add(s, mask)  small = Div(u, alpha)  top = ReduceMax(small, last)  d = Sub(small, top)  t = Mul(d, alpha)",
    ],
)
def test_scores_less_their_largest(check, between):
    model = attention(32, between, ", float[b, 1, 1, n] mask", {"last": [-1], "alpha": np.float32(32)})
    mask = np.where(np.arange(50) < np.array([[50], [7]]), 0, LOWEST).astype(np.float32)[:, None, None]
    assert len(check(model, [operands(32, 2, 50, 50) | {"mask": mask}])) == 1


@KERNELS
@pytest.mark.parametrize("precision", ["fp16", "fp32"])
@pytest.mark.parametrize("shown", [0, 0.5])
def test_a_mask_of_positions_and_lengths_is_not_stored(check, precision, shown):
    between = """behind = Sub(queries, keys)  past = GreaterOrEqual(behind, none)  near = Less(behind, window)
        both = And(past, near)  real = Less(keys, lengths)  seen = And(both, real)
        mask = Where(seen, shown, hidden)  t = Add(s, mask)"""
    constants = {"none": 0, "window": 90, "shown": np.float32(shown), "hidden": LOWEST}
    model = attention(32, between, ", int64[m, 1] queries, int64[n] keys, int64[b, 1, 1, 1] lengths", constants)
    samples = [
        operands(32, 2, m, n)
        | {
            "queries": np.arange(n - m, n)[:, None],
            "keys": np.arange(n),
            "lengths": np.reshape([n, n // 2], (2, 1, 1, 1)),
        }
        for m, n in ((301, 301), (1, 64), (5, 7))
    ]
    (detail,) = check(model, samples, precision)
    assert "select" in detail


@KERNELS
@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_soft_capping(check, precision):
    between = "d = Div(s, cap)  h = Tanh(d)  c = Mul(h, cap)  t = Add(c, mask)"
    model = attention(64, between, ", float[b, 1, m, n] mask", {"cap": np.float32(1.5)})
    masks = [np.where(np.tri(77, dtype=bool), shown, LOWEST).astype(np.float32) for shown in (0, random_array(77, 77))]
    (detail,) = check(model, [operands(64, 1, 77, 77) | {"mask": mask[None, None]} for mask in masks], precision)
    assert "cap" in detail


@pytest.mark.parametrize(("device", "tactic"), [("emulator", ""), ("cuda", "")])
@pytest.mark.parametrize("depth", [20, 160, 256, 324, 512])
def test_any_head_size(check, depth):
    details = check(
        attention(depth, "t = Identity(s)"), [operands(depth, *size) for size in ((1, 150, 203), (2, 1, 1))]
    )
    assert len(details) == (2 if depth > 256 else 1)


@KERNELS
def test_scores_that_keep_growing(check):
    inputs = operands(64, 1, 70, 700)
    inputs["q"][..., 0], inputs["k"][:, :, 0] = 8, np.arange(700) / 16
    check(attention(64, "t = Identity(s)"), [inputs])


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(("floor", "is_fused"), [(np.finfo(np.float32).min, True), (-1e9, True), (-1.0, False)])
def test_a_floor_under_the_masked_scores(device, floor, is_fused):
    """The first query sees no key, and so weighs all alike."""
    model = parse_model(
        """g (float[2, 3, 5, 8] q, float[2, 3, 8, 7] k, float[2, 3, 7, 8] v, float[2, 1, 5, 7] mask)
            => (float[2, 3, 5, 8] y) {
            scores = MatMul(q, k)  masked = Add(scores, mask)  raised = Max(masked, floor)
            weights = Softmax<axis = -1>(raised)  y = MatMul(weights, v)
        }""",
        {"floor": np.float32(floor)},
    )
    mask = np.where(random_array(2, 1, 5, 7) > 0.5, -np.inf, random_array(2, 1, 5, 7)).astype(np.float32)
    mask[:, :, 0] = -np.inf
    inputs = {"q": random_array(2, 3, 5, 8), "k": random_array(2, 3, 8, 7), "v": random_array(2, 3, 7, 8), "mask": mask}
    engine = propfan.build(model, device=device)
    assert relative_error(engine.run(inputs)["y"], oracle(model, inputs)["y"]) < 1e-5
    assert any(layer.kind == "Attention" for layer in engine.layers) == is_fused


SPELLINGS = {
    "a scale for each head": "u = Mul(r, each)  t = Add(u, table)  p = Softmax(t)  y = MatMul(p, v)",
    "a bias by rows and columns of an image": """g = Reshape(r, grid)  h = Add(g, down)  i = Add(h, across)
        t = Reshape(i, square)  p = Softmax(t)  y = MatMul(p, v)""",
    "the values first": """p = Softmax(r)  a = Transpose<perm = [0, 1, 3, 2]>(p)  b = Transpose<perm = [0, 1, 3, 2]>(v)
        c = MatMul(b, a)  y = Transpose<perm = [0, 1, 3, 2]>(c)""",
}


def spelled(body):
    constants = {
        "each": np.float32([0.4, -0.1, 0.02]).reshape(3, 1, 1),
        "table": random_array(3, 42, 42),
        "grid": np.int64([-1, 3, 6, 7, 6, 7]),
        "square": np.int64([-1, 3, 42, 42]),
        "down": random_array(3, 6, 7, 6, 1),
        "across": random_array(3, 6, 7, 1, 7),
    }
    ports = "float[b, 3, 42, 8] q, float[b, 3, 8, 42] k, float[b, 3, 42, 8] v"
    return parse_model(f"g ({ports}) => (float[b, 3, 42, 8] y) {{ r = MatMul(q, k)  {body} }}", constants)


@KERNELS
@pytest.mark.parametrize("name", SPELLINGS)
def test_other_spellings_are_one_kernel(check, name):
    assert len(check(spelled(SPELLINGS[name]), [operands(8, batch, 42, 42) for batch in (2, 5)])) == 1


@pytest.mark.parametrize(
    "body",
    [
        *SPELLINGS.values(),
        "u = Add(r, table)  t = Mul(u, each)  p = Softmax(t)  y = MatMul(p, v)",
        "u = Mul(r, table)  p = Softmax(u)  y = MatMul(p, v)",
        "g = Reshape(r, grid)  s = Softmax(g)  p = Reshape(s, square)  y = MatMul(p, v)",
    ],
)
def test_other_spellings_and_their_near_misses_are_right(body, device):
    model, sample = spelled(body), operands(8, 2, 42, 42)
    assert relative_error(propfan.build(model, device=device).run(sample)["y"], oracle(model, sample)["y"]) < 1e-5


def test_a_head_with_a_far_smaller_scale_keeps_its_queries_in_float16(device):
    ports = "float16[2, 20, 8] q, float16[2, 8, 20] k, float16[2, 20, 8] v"
    body = "r = MatMul(q, k)  t = Mul(r, each)  p = Softmax(t)  y = MatMul(p, v)"
    model = parse_model(f"g ({ports}) => (float16[2, 20, 8] y) {{ {body} }}", {"each": np.float16([[[3e4]], [[0.5]]])})
    q, k, v = random_array(2, 20, 8) / 100, random_array(2, 8, 20) * 100, random_array(2, 20, 8)
    k[0] /= 3e4
    sample = {"q": q.astype(np.float16), "k": k.astype(np.float16), "v": v.astype(np.float16)}
    assert relative_error(propfan.build(model, device=device).run(sample)["y"], oracle(model, sample)["y"]) < 3e-3
