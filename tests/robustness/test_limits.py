"""Small files that ask for much are refused, or handled, under a cap on memory and time."""

import resource
import subprocess

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import propfan
from support import BUILD, check, make_model, node, node_model, parse_model, random_array

VECTOR = (np.float32, ["N"])


def nested_ifs(depth):
    """Made in place, since Python's protobuf cannot copy a message this deep."""
    model = make_model([], {"c": (np.bool_, []), "x": VECTOR}, {"y0": VECTOR})
    graph = model.graph
    for level in range(depth):
        other = onnx.parser.parse_graph(f"e () => (float[N] e{level}) {{ e{level} = Neg(x) }}")
        graph.node.append(node("If", "c", f"y{level}", else_branch=other))
        graph = graph.node[0].attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        graph.output.add(name=f"y{level + 1}")
    graph.node.append(node("Abs", "x", f"y{depth}"))
    return model


def nested_calls(depth, calls):
    model = make_model([node("F0", "x", "y", domain="f")], {"x": VECTOR}, {"y": VECTOR}, opset={"": 21, "f": 1})
    for level in range(depth):
        called = {"op_type": f"F{level + 1}", "domain": "f"} if level + 1 < depth else {"op_type": "Sin"}
        body = [node(inputs=f"t{i}", outputs=f"t{i + 1}", **called) for i in range(calls)]
        model.functions.append(helper.make_function("f", f"F{level}", ["t0"], [f"t{calls}"], body, model.opset_import))
    return model


def sparse(size):
    model = make_model([node("Add", "x s", "y")], {"x": VECTOR}, {"y": VECTOR})
    values, places = numpy_helper.from_array(np.float32([1]), "s"), numpy_helper.from_array(np.int64([0]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [size]))
    return model


def size_arithmetic(step, count):
    """Each step computes the size `b` from the size `a`."""
    steps = [step.replace("@a", f"n{i}").replace("@b", f"n{i + 1}").replace("@", f"t{i}") for i in range(count)]
    nodes = f"n0 = Shape(x)  {' '.join(steps)}  y = ConstantOfShape(n{count})"
    return parse_model(f"g (float[N] x) => (float[M] y) {{ {nodes} }}", {"one": [1], "three": [3], "prime": [1009]})


def product_of_sums(rank):
    pads = {"pads": np.ones(2 * rank, np.int64), "flat": [-1]}
    nodes = [node("Pad", "x pads", "p"), node("Reshape", "p flat", "y")]
    return make_model(nodes, {"x": (np.float32, [f"n{axis}" for axis in range(rank)])}, {"y": VECTOR}, pads)


def huge_constant(nodes):
    return parse_model(
        f"g (float[N] x) => (float[N] y) {{ {nodes} y = Add(x, s) }}", {"shape": [2**20] * 2, "z": np.float32(0)}
    )


def doubling(count):
    steps = "".join(f"c{i + 1} = Concat<axis = 0>(c{i}, c{i})  " for i in range(count))
    text = f"g (float[N] x) => (float[N] y) {{ {steps} y = Add(x, c{count}) }}"
    return parse_model(text, {"c0": np.float32([1, 2])})


def many_constants(count):
    """Each takes a megabyte once it is computed."""
    nodes = [node("Range", "zero end one", "r")]
    for i in range(count):
        nodes += [node("Add", f"r k{i}", f"c{i}"), node("Mul", f"x{i} c{i}", f"x{i + 1}")]
    numbers = {"zero": 0, "end": 2**18, "one": 1} | {f"k{i}": i + 1 for i in range(count)}
    return make_model(nodes, {"x0": VECTOR}, {f"x{count}": VECTOR}, {k: np.float32(v) for k, v in numbers.items()})


# The model, and words of the refusal or None.
REQUESTS = {
    "60 nested subgraphs": (lambda: nested_ifs(60), None),
    "66 nested subgraphs": (lambda: nested_ifs(66), "nest over 64 deep"),
    "500 nested subgraphs": (lambda: nested_ifs(500), "nest over 64 deep"),
    "60 nested calls": (lambda: nested_calls(60, 1), None),
    "5,000 nested calls": (lambda: nested_calls(5000, 1), "nest over 64 deep"),
    "2**50 calls": (lambda: nested_calls(50, 2), "expand to over 1000000 nodes"),
    "32 axes": (lambda: node_model("Softmax", {"x": (np.float32, [1] * 32)}), None),
    "100,000 axes": (lambda: node_model("Softmax", {"x": (np.float32, [1] * 100_000)}), "the limit is 32"),
    "a sparse terabyte": (lambda: sparse(2**38), "takes over 2147483648 bytes"),
    "a constant terabyte": (
        lambda: huge_constant("c = ConstantOfShape(shape)  e = Cos(c)  s = ReduceSum<keepdims = 0>(e)"),
        None,
    ),
    "a size from a constant terabyte": (
        lambda: huge_constant(
            "c = ConstantOfShape(shape)  e = Cos(c)  m = ReduceMax<keepdims = 0>(e)  s = Range(z, m, m)"
        ),
        None,
    ),
    "a constant that doubles 40 times": (lambda: doubling(40), None),
    "a constant that doubles 60 times": (lambda: doubling(60), "2^48"),
    "2,000 computed constants": (lambda: many_constants(2000), None),
    "a column at the end of int64": (
        lambda: node_model(
            "TfIdfVectorizer",
            {"x": (np.int64, [2])},
            mode="TF",
            min_gram_length=1,
            max_gram_length=1,
            max_skip_count=0,
            pool_int64s=[5],
            ngram_counts=[0],
            ngram_indexes=[2**63 - 1],
        ),
        "beyond 2^48",
    ),
    "a long pattern": (
        lambda: node_model("RegexFullMatch", {"x": (object, [1])}, pattern="(" * 100_000 + ")" * 100_000),
        "the limit is 4096",
    ),
    "a size that is squared 64 times": (lambda: size_arithmetic("@ = Mul(@a, @a)  @b = Add(@, one)", 64), None),
    "a size that doubles its formula": (lambda: size_arithmetic("@ = Mul(@a, three)  @b = Mod(@, prime)", 300), None),
    "a product of 32 sums": (lambda: product_of_sums(32), None),
}


def under_caps():
    resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
    resource.setrlimit(resource.RLIMIT_CPU, (20, 20))


@pytest.mark.parametrize("name", REQUESTS)
def test_a_large_request_is_settled_under_caps(tmp_path, name):
    make, words = REQUESTS[name]
    (tmp_path / "model.onnx").write_bytes(make().SerializeToString())
    for command in (["build", "model.onnx", "-o", "a.engine"], ["inspect", "a.engine"])[: 1 if words else 2]:
        command = [BUILD / "bin/propfan", *command, "--device", "none"]
        result = subprocess.run(command, cwd=tmp_path, preexec_fn=under_caps, capture_output=True, text=True)
        assert result.returncode in ((1, 2) if words else (0,)), result.stderr[-500:]
        assert (words or "") in result.stderr


@pytest.mark.parametrize(("factor", "count"), [("three", 40), ("@a", 4)])
def test_long_arithmetic_on_sizes_is_right(device, factor, count):
    engine = propfan.build(size_arithmetic(f"@ = Mul(@a, {factor})  @b = Mod(@, prime)", count), device=device)
    for size in (1, 7, 100_003):
        expected = size * 3**count if factor == "three" else size**2**count
        assert engine.run({"x": random_array(size)})["y"].shape == (expected % 1009,)


def test_a_long_chain_of_slices_and_pads_is_right(device):
    steps = "".join(
        f"a{i} = Slice(x{i}, one, end, zero, two)  x{i + 1} = Concat<axis = 0>(a{i}, x{i}, a{i})\n"
        if i % 10 == 0
        else f"a{i} = Slice(x{i}, one, end)  x{i + 1} = Pad(a{i}, pads)\n"
        for i in range(60)
    )
    constants = {"zero": [0], "one": [1], "two": [2], "end": [50], "pads": [0, 2]}
    model = parse_model(f"g (float[N] x0) => (float[M] x60) {{ {steps} }}", constants)
    for size in (3, 70):
        check(model, {"x0": random_array(size)}, device)


def test_a_window_costs_its_pixels_and_not_its_padding():
    reach = 2**30
    model = node_model("MaxPool", {"x": (np.float32, [1, 1, 2, 2])}, kernel_shape=[2 * reach] * 2, pads=[reach] * 4)
    y = propfan.build(model, device="reference").run({"x": np.float32([[[[1, 7], [3, 2]]]])})["y"]
    assert y.tolist() == [[[[7] * 3] * 3]]


# By name: the nodes, and values of `sizes` whose sum or product is right if it wraps at 2**64.
WRAPPING = {
    "Pad": ("p = Pad(x, sizes)  y = Relu(p)", [2**63 - 1, 2**63 - 1]),
    "Reshape": ("r = Reshape(x, sizes)  y = ReduceSum<keepdims = 0>(r, zero)", [2**62 + 1, 4]),
    "Expand": ("s = ReduceSum(x)  e = Expand(s, sizes)  y = Reshape(e, flat)", [2**32, 2**32]),
    "Split": ("a, b, y = Split(x, sizes)", [2**63 - 1, 2**63 - 1, 6]),
    "Tile": ("t = Tile(x, sizes)  y = Relu(t)", [2**62 + 1]),
}


@pytest.mark.parametrize("constant", [False, True])
@pytest.mark.parametrize("name", WRAPPING)
def test_sizes_that_wrap_are_refused(name, constant, device):
    nodes, sizes = WRAPPING[name]
    constants, inputs = {"zero": [0], "flat": [-1]}, {"x": random_array(4)}
    (constants if constant else inputs)["sizes"] = np.array(sizes)
    ports = "float[4] x" if constant else f"float[4] x, int64[{len(sizes)}] sizes"
    with pytest.raises(propfan.Error) as caught:
        propfan.build(parse_model(f"g ({ports}) => (float[?] y) {{ {nodes} }}", constants), device=device).run(inputs)
    assert caught.value.code in ("invalid_input", "invalid_model", "unsupported")
