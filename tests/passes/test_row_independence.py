"""The proof that lets `deploy triton` batch, beside what models really do with the rows of a batch."""

import numpy as np
import onnx
import pytest

import propfan
from support import ROOT, assert_close, parse_model, random_array

CONSTANTS = {
    "zero": np.int64(0),
    "one": np.int64(1),
    "four": np.int64(4),
    "first": np.int64([0]),
    "second": np.int64([1]),
    "flat": np.int64([-1]),
    "fours": np.int64([-1, 4]),
    "across": np.int64([4, -1]),
    "twelves": np.int64([-1, 12]),
    "cube": np.int64([-1, 3, 4]),
    "time_first": np.int64([3, -1, 4]),
    "image": np.int64([-1, 1, 3, 4]),
    "grid": np.int64([-1, 3, 2, 2]),
    "far": np.int64([-(2**62)]),
    "yes": np.bool_(True),
    "limit": np.float32(1e6),
    "w": random_array(4, 4, seed=1),
    "kernel": random_array(2, 3, 2, seed=2),
    "codes": random_array(3, 4, dtype=np.int8, seed=4),
    "steps": random_array(3, 2, seed=5),
    "gates": random_array(1, 16, 4, seed=3),
}
COUNT = "s = Shape(x)  n = Gather(s, zero)"
PLACES = f"{COUNT}  r = Range(zero, n, one)"
LOOP = "y = Loop({}, yes, x) <body = b (int64 k, bool c, float[?, 3, 4] v) => (bool d, float[?, 3, 4] u) {{ {} }}>"
IF = "y = If({}) <then_branch = t () => (float[?, 3, 4] a) {{ {} }}, else_branch = e () => (float[?, 3, 4] b) {{ {} }}>"

# Each gives y from float[n, 3, 4] x and int64[n, 3, 4] i, whose elements are below 3.
INDEPENDENT = {
    "softmax": "y = Softmax(x)",
    "attention": "q = MatMul(x, w)  k = Transpose<perm = [0, 2, 1]>(x)  s = MatMul(q, k)  y = MatMul(s, x)",
    "rows folded into tokens": "f = Reshape(x, fours)  p = MatMul(f, w)  y = Reshape(p, cube)",
    "time first": """t = Transpose<perm = [1, 0, 2]>(x)  f = Reshape(t, fours)  p = Softmax(f)
        u = Reshape(p, time_first)  y = Transpose<perm = [1, 0, 2]>(u)""",
    "rows as columns": """f = Reshape(x, fours)  t = Transpose(f)  p = MatMul(w, t)
        u = Transpose(p)  y = Reshape(u, cube)""",
    "convolution": "c = Conv(x, kernel)  y = MaxPool<kernel_shape = [2]>(c)",
    "maximum of a row": "m = ReduceMax(x, second)  y = Div(x, m)",
    "top": "v, y = TopK(x, second)",
    "embedding": "y = Gather(w, i)",
    "quantised embedding": "t = DequantizeLinear<axis = 1, block_size = 2>(codes, steps)  y = Gather(t, i)",
    "strings": "t = Cast<to = 8>(i)  y = StringConcat(t, t)",
    "gather in a row": "y = GatherElements<axis = 1>(x, i)",
    "scatter in a row": 'y = ScatterElements<axis = 2, reduction = "add">(x, i, x)',
    "own row by number": f"{PLACES}  y = Gather(x, r)",
    "pooled token": f"""{PLACES}  f = Reshape(x, twelves)  a = ArgMax<axis = 1>(f)  c = Unsqueeze(r, second)
        j = Concat<axis = 1>(c, a)  y = GatherND(f, j)""",
    "sampling": "m = Reshape(x, image)  g = Reshape(x, grid)  y = GridSample(m, g)",
    "recurrent": """t = Transpose<perm = [1, 0, 2]>(x)  h = LSTM<hidden_size = 4>(t, gates, gates)
        y = Transpose<perm = [2, 0, 1, 3]>(h)""",
    "loop": LOOP.format("four", "d = Identity(c)  u = Softmax(v)"),
}

DEPENDENT = {
    "over the maximum": "m = ReduceMax(x)  y = Div(x, m)",
    "a floor that made-up data never reaches": "m = ReduceMax(x)  f = Sub(m, limit)  y = Max(x, f)",
    "dynamic quantisation": "y, s, z = DynamicQuantizeLinear(x)",
    "reversed": "y = Slice(x, flat, far, first, flat)",
    "sorted": "s = Shape<end = 1>(x)  y, j = TopK<axis = 0>(x, s)",
    "reshaped across": "f = Reshape(x, across)  p = Softmax(f)  y = Reshape(p, cube)",
    "shuffled": "t = Transpose<perm = [1, 0, 2]>(x)  y = Reshape(t, cube)",
    "similarity": "f = Reshape(x, twelves)  t = Transpose(f)  s = MatMul(f, t)  y = MatMul(s, f)",
    "over the count": f"{COUNT}  c = Cast<to = 1>(n)  y = Div(x, c)",
    "the place": f"{PLACES}  y = Identity(r)",
    "embedding of the place": f"{PLACES}  y = Gather(w, r)",
    "the row before": f"{PLACES}  p = Sub(r, one)  y = Gather(x, p)",
    "any row": "y = GatherElements<axis = 0>(x, i)",
    "an unchecked offset": f"""{PLACES}  m = ReduceMin<keepdims = 0>(i, second)  k = Gather<axis = 1>(m, zero)
        j = Add(r, k)  y = Gather(x, j)""",
    "scatter to any row": "y = ScatterElements<axis = 0>(x, i, x)",
    "recurrent over the rows": "h = LSTM<hidden_size = 4>(x, gates, gates)  y = Relu(h)",
    "in a loop": LOOP.format("four", "d = Identity(c)  u = Softmax<axis = 0>(v)"),
    "a turn for each row": COUNT + "  " + LOOP.format("n", "d = Identity(c)  u = Softmax(v)"),
    "a branch on the count": f"{COUNT}  c = Equal(n, one)  " + IF.format("c", "a = Neg(x)", "b = Relu(x)"),
    "one draw for all": "r = RandomNormal<shape = [4]>()  y = Add(x, r)",
}


@pytest.fixture
def deploy(cli, tmp_path):
    """Gives whether the model is batched, and what the command said."""

    def run(model):
        onnx.save(model, tmp_path / "net.onnx")
        result = cli("deploy", "triton", "net.onnx", "-o", "repo", "--device", "none")
        return "dynamic_batching" in (tmp_path / "repo/net/config.pbtxt").read_text(), result.stderr

    return run


def model_of(body):
    return parse_model(f"g (float[n, 3, 4] x, int64[n, 3, 4] i) => (y) {{ {body} }}", CONSTANTS)


def assert_rows_are_as_alone(model, inputs):
    engine = propfan.build(model, device="reference")
    together = engine.run(inputs)
    for row in range(3):
        alone = engine.run({name: array[row : row + 1] for name, array in inputs.items()})
        assert_close({name: array[row : row + 1] for name, array in together.items()}, alone)


@pytest.mark.parametrize("name", INDEPENDENT)
def test_independent_rows_are_batched(deploy, name):
    model = model_of(INDEPENDENT[name])
    is_batched, messages = deploy(model)
    assert is_batched, messages
    assert_rows_are_as_alone(model, {"x": random_array(3, 3, 4), "i": random_array(3, 3, 4, dtype=np.int64) % 3})


@pytest.mark.parametrize("name", DEPENDENT)
def test_dependent_rows_are_not(deploy, name):
    is_batched, messages = deploy(model_of(DEPENDENT[name]))
    assert not is_batched and "may depend on" in messages


@pytest.mark.parametrize(("branch", "expected"), [("a = Neg(x)", True), ("a = Softmax<axis = 0>(x)", False)])
def test_both_branches_count(deploy, branch, expected):
    body = "s = Shape(x)  n = Gather(s, one)  c = Equal(n, four)  " + IF.format("c", branch, "b = Relu(x)")
    assert deploy(parse_model(f"g (float[n, t, 4] x) => (y) {{ {body} }}".replace("3", "?"), CONSTANTS))[0] == expected


@pytest.mark.parametrize(("tokens", "expected"), [("Add(x, ids)", True), ("Identity(x)", False)])
def test_an_index_into_flattened_rows_must_be_known_to_fit(deploy, tokens, expected):
    """Only the sum shows that `ids` is no longer than the rows that it picks from."""
    graph = f"""g (float[n, t] x, float[n, u] ids) => (y) {{
        h = {tokens}  s = Shape(h)  n = Gather(s, zero)  width = Gather(s, one)  r = Range(zero, n, one)
        start = Mul(r, width)  a = ArgMax<axis = 1, keepdims = 0>(ids)  j = Add(start, a)
        f = Reshape(h, flat)  y = Gather(f, j)
    }}"""
    assert deploy(parse_model(graph, CONSTANTS))[0] == expected


def test_a_detector_with_its_suppression_is_batched(deploy):
    graph = """g (float[n, 6, 4] boxes, float[n, 6, 2] scores) => (count, found, best, labels) {
        count, found, best, labels = TRT.EfficientNMS_TRT
            <score_threshold = 0.1, iou_threshold = 0.5, max_output_boxes = 3>(boxes, scores)
    }"""
    model = parse_model(graph, opset={"": 21, "TRT": 1})
    is_batched, messages = deploy(model)
    assert is_batched, messages
    assert_rows_are_as_alone(model, {"boxes": random_array(3, 6, 4), "scores": random_array(3, 6, 2)})


@pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])
@pytest.mark.parametrize("name", ["tiny_bert", "tiny_resnet"])
def test_exported_models_are_batched(deploy, name, exporter):
    is_batched, messages = deploy(onnx.load(ROOT / f"tests/data/{name}.{exporter}.onnx"))
    assert is_batched, messages
