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
    return parse_model(f"g (float[N] x) => (float[N] y) {{ {nodes} y = Add(x, s) }}", {"shape": [2**20] * 2, "z": 0.0})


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
    "a long pattern": (
        lambda: node_model("RegexFullMatch", {"x": (object, [1])}, pattern="(" * 100_000 + ")" * 100_000),
        "the limit is 4096",
    ),
    "a size that is squared 64 times": (lambda: size_arithmetic("@ = Mul(@a, @a)  @b = Add(@, one)", 64), None),
    "a size that doubles its formula": (lambda: size_arithmetic("@ = Mul(@a, three)  @b = Mod(@, prime)", 300), None),
    "a product of 32 sums": (lambda: product_of_sums(32), "over 1000000 parts"),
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


def test_long_arithmetic_on_sizes_is_right(device):
    model = size_arithmetic("@ = Mul(@a, three)  @b = Mod(@, prime)", 40)
    engine = propfan.build(model, device=device)
    for size in (1, 7):
        assert engine.run({"x": random_array(size)})["y"].shape == (size * 3**40 % 1009,)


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
