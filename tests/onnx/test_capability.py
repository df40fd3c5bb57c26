"""The report of what keeps a model from being built, and the pieces that it is cut into."""

import json

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

import propfan
from support import assert_close, make_model, node, parse_model, random_array

OPSETS = {"": 21, "vendor": 1}


class Twice(OpRun):
    op_domain = "vendor"

    def _run(self, x):
        return (x * 2,)


def evaluate(model, values):
    evaluator = ReferenceEvaluator(model, new_ops=[Twice])
    results = evaluator.run(None, {port.name: values[port.name] for port in model.graph.input})
    return dict(zip(evaluator.output_names, results, strict=True))


def mixed_model():
    """`a` is read both inside its piece and after it, `b` through a capture, and `w` by two pieces."""
    text = """g (float[N] x, bool c) => (float[N] y, float[N] a2, float[N] x) {
        [n0] a = Mul(x, w)
        [n1] a2 = Neg(a)
        [n2] t = vendor.Twice(a2)
        [n3] b = vendor.Twice(t)
        [n4] s = Sum(b, a, w)
        [n5] u = vendor.Twice(s)
        [n6] y = If(c) <then_branch = p () => (float[N] r) { r = Add(u, b) },
                        else_branch = q () => (float[N] z) { z = Identity(u) }>
    }"""
    return parse_model(text, {"w": random_array(1)}, OPSETS)


def test_supported_model_has_no_problems_and_no_pieces():
    report = propfan.capability(parse_model("g (float[N] x) => (float[N] y) { y = Relu(x) }"), partition=True)
    assert report == propfan.Capability([], [])


def test_finds_every_problem_and_no_follow_on_ones():
    model = parse_model("""g (float[N] x) => (float[N] y, float[N] z) <double[N] a, float[1, 1, 1] b> {
        [first] a = Mystery(x)
        [wrongly_hinted] sum = Add(a, x)
        [second] b = Enigma(sum)
        [attribute] y = Cast <to = 14> (b)
        [invalid] z = Concat <axis = 3> (x, x)
    }""")
    problems = propfan.capability(model).problems
    assert [(problem.index, problem.node, problem.op_type) for problem in problems] == [
        (0, "first", "Mystery"),
        (2, "second", "Enigma"),
        (3, "attribute", "Cast"),
        (4, "invalid", "Concat"),
    ]
    with pytest.raises(propfan.Error, match=rf"Mystery \(node 'first'\): {problems[0].reason}") as caught:
        propfan.build(model, device="none")
    assert caught.value.code == "unsupported"


def test_stack_of_functions_and_subgraphs():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 21, "local" : 1]>
        g (bool c, float[N] x) => (float[N] y) { t = Neg(x)  [call] y = local.Outer(c, t) }
        <domain: "local", opset_import: ["" : 21]>
        Outer (c, x) => (y) {
            [choice] t = If(c) <then_branch = p () => (float[] a) { [deep] a = Enigma(x) },
                                else_branch = q () => (float[] b) { b = Neg(x) }>
            [shallow] y = Mystery(t)
        }""")
    report = propfan.capability(model, partition=True)
    assert [(problem.index, problem.node, problem.stack) for problem in report.problems] == [
        (1, "deep", ("call (Outer)", "choice (If)")),
        (1, "shallow", ("call (Outer)",)),
    ]
    assert [len(onnx.load_from_string(piece.model).functions) for piece in report.pieces] == [0, 1]


def test_problem_in_a_loop_is_listed_once():
    model = parse_model("""g (int64 n, float[1] x) => (float[] y) {
        y = Loop(n, "", x) <body = b (int64 i, bool go, float[] v) => (bool again, float[] w) {
            again = Identity(go)
            w = Mystery(v)
        }>
    }""")
    assert [problem.op_type for problem in propfan.capability(model).problems] == ["Mystery"]


def test_problems_in_a_sequence_map_are_listed_one_by_one():
    model = parse_model("""g (seq(float[N]) xs) => (seq(float[N]) ys) {
        [each] ys = SequenceMap(xs) <body = b (float[N] x) => (float[N] y) {
            [first] t = Mystery(x)
            [second] y = Enigma(t)
        }>
    }""")
    problems = propfan.capability(model).problems
    assert [(problem.node, problem.stack[0]) for problem in problems] == [
        ("first", "each (SequenceMap)"),
        ("second", "each (SequenceMap)"),
    ]


@pytest.mark.parametrize("source", ["Mystery", "Identity"], ids=["after an unknown node", "on an unknown rank"])
@pytest.mark.parametrize(
    ("faulty", "reason"),
    [
        ('Pad <mode = "mirror"> (t, pads)', "'mode' is 'mirror'"),
        ("Relu <slope = 2> (t)", "no attribute 'slope'"),
        ("Add (t)", "needs 2 inputs"),
        ("com.microsoft.MatMulNBits <bits = 3, K = 4, N = 4, block_size = 4> (t, t, t)", "bits is 3"),
    ],
)
def test_a_fault_shows_where_the_types_are_not_known(source, faulty, reason):
    text = f"g (float[] x, int64[2] pads) => (float[] y) {{ t = {source}(x)  [faulty] y = {faulty} }}"
    model = parse_model(text, opset={"": 21, "com.microsoft": 1})
    last = propfan.capability(model).problems[-1]
    assert last.node == "faulty"
    assert reason in last.reason
    with pytest.raises(propfan.Error):
        propfan.build(model, device="none")


def test_input_of_an_unsupported_type():
    model = parse_model("g (map(int64, float) table, float[N] x) => (float[N] y) { y = Neg(x) }")
    (problem,) = propfan.capability(model).problems
    assert (problem.node, problem.op_type, problem.index) == ("table", "input", -1)


@pytest.mark.parametrize("reverse", [False, True])
def test_pieces_compute_the_model(reverse):
    model = mixed_model()
    values = {"x": random_array(3), "c": np.array(True)}
    expected = evaluate(model, values)
    if reverse:
        model.graph.node.reverse()
    pieces = propfan.capability(model, partition=True).pieces
    assert [piece.supported for piece in pieces] == [True, False, True, False, True]
    for piece in pieces:
        part = onnx.load_from_string(piece.model)
        assert (propfan.capability(part).problems == []) == piece.supported
        if piece.supported:
            engine = propfan.build(part, device="reference")
            values |= engine.run({port.name: values[port.name] for port in engine.inputs})
        else:
            values |= evaluate(part, values)
    assert_close({name: values[name] for name in expected}, expected)


def test_boundary_types_come_from_readers_else_are_float(capfd):
    model = parse_model("""g (double[N] x) => (double[N] y, int64[1] z) {
        a, places, free = Mystery(x)
        sum = Add(a, x)
        y = Gather(sum, places)
        z = Shape(free)
    }""")
    first = onnx.load_from_string(propfan.capability(model, partition=True).pieces[0].model)
    types = {port.name: port.type.tensor_type.elem_type for port in first.graph.output}
    assert types == {"a": onnx.TensorProto.DOUBLE, "places": onnx.TensorProto.INT64, "free": onnx.TensorProto.FLOAT}
    assert "'free'" in capfd.readouterr().err


@pytest.mark.parametrize(
    "rest",
    [
        "t = Neg(a)  u = Transpose(t)  z = Add(u, x)",
        "t = Abs(a)  z = Concat <axis = 0> (t, t)",
        "y = If(c) <then_branch = p () => (double[] r) { r = Add(a, x) },"
        "           else_branch = q () => (double[] s) { s = Neg(x) }>  z = Neg(y)",
        "z = local.Plus(a, x)",
    ],
    ids=["distant reader", "output", "subgraph", "function"],
)
def test_boundary_types_come_from_afar(rest, capfd):
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["" : 21, "local" : 1]>
        g (double[N] x, bool c) => (double[M] z) {{ a = Mystery(x)  {rest} }}
        <domain: "local", opset_import: ["" : 21]>
        Plus (p, q) => (r) {{ r = Add(p, q) }}""")
    first, second = propfan.capability(model, partition=True).pieces
    assert onnx.load_from_string(first.model).graph.output[0].type.tensor_type.elem_type == onnx.TensorProto.DOUBLE
    assert propfan.capability(second.model).problems == []
    assert "float32" not in capfd.readouterr().err


def test_a_guessed_type_is_one_that_the_reader_takes(capfd):
    model = parse_model(
        "g (float[N] x) => (float[N] y) <float k = {0.5}> { q = Mystery(x)  y = DequantizeLinear(q, k) }"
    )
    engine = propfan.build(propfan.capability(model, partition=True).pieces[1].model, device="reference")
    assert "'q', so the pieces declare it as uint8" in capfd.readouterr().err
    assert engine.run({"q": np.array([200], np.uint8)})["y"].tolist() == [100]


@pytest.mark.parametrize(
    "passing",
    [
        "t = Identity(s)",
        """two = Constant <value_int = 2> ()
        t = Loop(two, "", s) <body = b (int64 i, bool go, seq(int32[N]) a) => (bool again, seq(int32[N]) c) {
            again = Identity(go)  c = Identity(a)
        }>""",
    ],
    ids=["identity", "loop"],
)
def test_a_boundary_can_be_a_sequence(passing):
    text = f"g (int32[N] x) => (int32[M] y) {{ s = Mystery(x)  {passing}  y = ConcatFromSequence <axis = 0> (t) }}"
    model = parse_model(text)
    engine = propfan.build(propfan.capability(model, partition=True).pieces[1].model, device="reference")
    item = np.array([1, 2], np.int32)
    assert_close(engine.run({"s": [item, item]}), {"y": np.tile(item, 2)})


def test_types_that_propfan_lacks_stay_in_the_unsupported_pieces():
    model = parse_model("""g (complex64[N] x, float[N] w) => (complex64[N] y, float[N] z) {
        t = Identity(x)
        y = Identity(t)
        z = Neg(w)
    }""")
    first, second = propfan.capability(model, partition=True).pieces
    assert (first.supported, second.supported) == (False, True)
    assert onnx.load_from_string(first.model).graph.input[0] == model.graph.input[0]
    assert propfan.capability(second.model).problems == []


@pytest.mark.parametrize(("op_types", "count"), [(["Mystery"], 1), (["Mystery", "Relu"], 10_000)])
def test_ten_thousand_nodes(op_types, count):
    vector = (np.float32, [4])
    nodes = [node(op_types[i % len(op_types)], f"v{i}", f"v{i + 1}") for i in range(10_000)]
    model = make_model(nodes, {"v0": vector}, {"v10000": vector})
    model.graph.value_info.extend(onnx.helper.make_tensor_value_info(f"v{i}", 1, [4]) for i in range(1, 10_000))
    report = propfan.capability(model, partition=True)
    assert len(report.problems) == 10_000 // len(op_types)
    assert len(report.pieces) == count


def cells(text):
    return [[cell.strip() for cell in line.split("|")] for line in text.splitlines() if "|" in line]


def test_command_prints_and_saves_the_table(cli, tmp_path):
    onnx.save(mixed_model(), tmp_path / "model.onnx")
    result = cli("capability", "model.onnx", status=1)
    assert result.stdout.startswith("===== Summary =====\n")
    assert [row[:3] for row in cells(result.stdout)] == [
        ["Stack trace", "Operator", "Node"],
        *(["", "vendor.Twice", name] for name in ("n2", "n3", "n5")),
    ]
    assert {path.name: path.read_text() for path in (tmp_path / "propfan_capability").iterdir()} == {
        "results.txt": result.stdout
    }


def test_command_saves_the_pieces(cli, tmp_path):
    onnx.save(mixed_model(), tmp_path / "model.onnx")
    result = cli("capability", "model.onnx", "--with-partitioning", "-o", "out/pieces", status=1)
    assert cells(result.stdout) == [
        ["Operator", "Count", "Reason", "Nodes"],
        ["vendor.Twice", "3", "the operator is not supported", "[[2, 4], [5, 6]]"],
    ]
    report = json.loads(cli("capability", "model.onnx", "--with-partitioning", "--json", status=1).stdout)
    files = [piece["file"] for piece in report["pieces"]]
    assert files[:2] == ["supported_subgraph-nodes-0-1.onnx", "unsupported_subgraph-nodes-2-3.onnx"]
    assert sorted(path.name for path in (tmp_path / "out/pieces").iterdir()) == sorted([*files, "results.txt"])


def test_command_removes_the_pieces_of_its_last_report_and_nothing_else(cli, tmp_path):
    onnx.save(mixed_model(), tmp_path / "model.onnx")
    cli("capability", "model.onnx", "--with-partitioning", "-o", "out", status=1)
    (tmp_path / "out/supported_subgraph-nodes-8-9.onnx").write_text("mine")
    onnx.save(parse_model("g (float[N] x) => (float[N] y) { y = Mystery(x) }"), tmp_path / "model.onnx")
    cli("capability", "model.onnx", "--with-partitioning", "-o", "out", status=1)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [
        "results.txt",
        "supported_subgraph-nodes-8-9.onnx",
        "unsupported_subgraph-nodes-0-0.onnx",
    ]


def test_command_writes_nothing_for_a_supported_model(cli, tmp_path):
    onnx.save(parse_model("g (float[N] x) => (float[N] y) { y = Relu(x) }"), tmp_path / "model.onnx")
    assert len(cli("capability", "model.onnx", "--with-partitioning").stdout.splitlines()) == 1
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]
