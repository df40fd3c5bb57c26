"""If, Loop and Scan, sizes that depend on data, and nodes that are lowered only at run time."""

import numpy as np
import pytest

import propfan
from support import assert_close, check, make_model, node, oracle, parse_model, random_array


def floats(*values):
    return np.array(values, np.float32)


def check_each(model, runs, device):
    """One engine must serve every run, also after it is saved and loaded."""
    engine = propfan.build(model, device=device)
    loaded = propfan.load(engine.to_bytes(), device=device)
    for inputs in runs:
        expected = oracle(model, inputs)
        assert_close(engine.run(inputs), expected)
        assert_close(loaded.run(inputs), expected)
    return engine


def kinds(engine):
    return [layer.kind for layer in engine.layers]


def test_if_branches_of_different_rank(device):
    model = parse_model("""g (float[N, M] x) => (int64[R] shape, float[K] y) <int64[1] zero = {0}, int64[1] one = {1},
                                                                             int64[1] flat = {-1}> {
        rows = Shape <end = 1> (x)
        single = Equal(rows, one)
        r = If(single) <then_branch = t () => (float[] a) { a = Squeeze(x, zero) },
                        else_branch = e () => (float[] b) { b = Abs(x) }>
        shape = Shape(r)
        doubled = Add(r, r)
        y = Reshape(doubled, flat)
    }""")
    check_each(model, [{"x": random_array(rows, 3)} for rows in (1, 4, 1, 0)], device)


def test_if_branch_that_cannot_run_fails_only_when_taken(device):
    model = parse_model("""g (bool c, float[3] x) => (float[] y) <int64[1] zero = {0}> {
        [choice] y = If(c) <then_branch = t () => (float[] a) { [drop] a = Squeeze(x, zero) },
                            else_branch = e () => (float[] b) { b = Neg(x) }>
    }""")
    assert propfan.capability(model).problems == []
    x = floats(1, 2, 3)
    engine = check(model, {"c": np.array(False), "x": x}, device, {"y": -x})
    with pytest.raises(propfan.Error, match=r"then branch is taken.*'drop'.*size 3"):
        engine.run({"c": np.array(True), "x": x})


def test_if_with_a_known_condition_leaves_no_branch():
    model = parse_model("""g (float[N, 4] x) => (float[N, 4] y) <int64[1] four = {4}> {
        width = Shape <start = 1> (x)
        fits = Equal(width, four)
        y = If(fits) <then_branch = t () => (float[] a) { a = Neg(x) },
                      else_branch = e () => (float[] b) { b = Abs(x) }>
    }""")
    assert "If" not in kinds(check(model, {"x": random_array(2, 4)}, "reference"))


def test_if_branches_return_captures_and_different_sizes(device):
    model = parse_model("""g (bool c, float[N] x, float[M] z) => (float[K] y, float[N] same) {
        picked, same = If(c) <then_branch = t () => (float[] a, float[] a2) { a = Identity(x)  a2 = Neg(x) },
                              else_branch = e () => (float[] b, float[] b2) { b = Concat <axis = 0> (x, z)
                                                                              b2 = Identity(x) }>
        y = Mul(picked, picked)
    }""")
    runs = [{"c": np.array(c), "x": random_array(3), "z": random_array(2)} for c in (True, False, True)]
    check_each(model, runs, device)


def test_while_loop_runs_exactly_as_often_as_its_condition_holds(device):
    model = parse_model("""g (float x, float limit, int64 most) => (float y, float[T] trail) <float one = {1}> {
        start = Less(x, limit)
        y, trail = Loop(most, start, x) <body = b (int64 i, bool go, float v) => (bool again, float next, float item) {
            next = Add(v, one)
            item = Identity(v)
            again = Less(next, limit)
        }>
    }""")
    engine = propfan.build(model, device=device)
    for limit, most, trips in [(4, 2**63 - 1, 4), (1, 9, 1), (0, 9, 0), (9, 3, 3), (9, 0, 0), (9, -2, 0)]:
        results = engine.run({"x": np.float32(0), "limit": np.float32(limit), "most": np.int64(most)})
        assert_close(results, {"y": np.float32(trips), "trail": np.arange(trips, dtype=np.float32)})


def test_counted_loop_ignores_the_condition_of_its_body(device):
    model = parse_model("""g (int64 n) => (int64[T] steps) {
        steps = Loop(n, "") <body = b (int64 i, bool go) => (bool stop, int64 item) {
            stop = Not(go)
            item = Identity(i)
        }>
    }""")
    check(model, {"n": np.int64(3)}, device, {"steps": np.arange(3)})


def test_loop_carries_a_tensor_that_grows(device):
    model = parse_model(
        """g (int64 n, float[1, D] row) => (float[K, D] y) <bool yes = {1}> {
        y = Loop(n, yes, row) <body = b (int64 i, bool go, float[] rows) => (bool again, float[] more) {
            again = Identity(go)
            last = ReduceSum(rows, axis)
            more = Concat <axis = 0> (rows, last)
        }>
    }""",
        {"axis": np.array([0])},
    )
    check_each(model, [{"n": np.array(n), "row": random_array(1, 3)} for n in (3, 0, 1, 5)], device)


def test_loop_carries_a_tensor_whose_rank_grows(device):
    model = parse_model("""g (int64 n, float[2] x) => (float[] y) <bool yes = {1}, int64[1] zero = {0}> {
        y = Loop(n, yes, x) <body = b (int64 i, bool go, float[] v) => (bool again, float[] w) {
            again = Identity(go)
            w = Unsqueeze(v, zero)
        }>
    }""")
    engine = propfan.build(model, device=device)
    x = floats(1, 2)
    for n in (0, 3):
        assert_close(engine.run({"n": np.array(n), "x": x}), {"y": x.reshape([1] * n + [2])})


def test_loop_swaps_what_it_carries(device):
    model = parse_model("""g (int64 n, float[A] a, float[B] b) => (float[C] c, float[D] d) <bool yes = {1}> {
        c, d = Loop(n, yes, a, b) <body = body (int64 i, bool go, float[] p, float[] q)
                                               => (bool again, float[] p2, float[] q2) {
            again = Identity(go)
            p2 = Identity(q)
            q2 = Neg(p)
        }>
    }""")
    check_each(model, [{"n": np.array(n), "a": random_array(2), "b": random_array(5)} for n in (1, 2, 3)], device)


def test_nested_subgraphs_capture_from_every_level(device):
    model = parse_model("""g (int64 n, float[N] x) => (float[N] y) <bool yes = {1}, int64 two = {2}> {
        half = Sigmoid(x)
        y = Loop(n, yes, x) <body = outer (int64 i, bool go, float[] v) => (bool again, float[] w) {
            again = Identity(go)
            early = Less(i, two)
            w = If(early) <then_branch = t () => (float[] a) { a = Add(v, half) },
                           else_branch = e () => (float[] b) { b = Mul(v, x) }>
        }>
    }""")
    check_each(model, [{"n": np.array(4), "x": random_array(size)} for size in (3, 1)], device)


def test_scan_with_axes_and_directions(device):
    model = parse_model("""g (float[B] start, float[B, T] x, float[T, B] z) => (float[B] last, float[B, T] sums) {
        last, sums = Scan(start, x, z) <num_scan_inputs = 2, scan_input_axes = [-1, 0], scan_input_directions = [1, 0],
                                        scan_output_axes = [1], scan_output_directions = [1],
            body = b (float[B] state, float[B] p, float[B] q) => (float[B] next, float[B] item) {
                product = Mul(p, q)
                next = Add(state, product)
                item = Identity(next)
            }>
    }""")
    runs = [{"start": random_array(b), "x": random_array(b, t), "z": random_array(t, b)} for b, t in [(2, 5), (3, 1)]]
    check_each(model, runs, device)


def test_batched_scan_pads_short_sequences(device):
    text = """g (int64[2] lengths, float[2, 1] start, float[2, 3, 1] x) => (float[2, 1] last, float[2, 3, 1] sums) {
        last, sums = Scan(lengths, start, x) <num_scan_inputs = 1, directions = [1],
            body = b (float[1] state, float[1] p) => (float[1] next, float[1] item) {
                next = Add(state, p)
                item = Identity(next)
            }>
    }"""
    inputs = {"lengths": np.array([3, 2]), "start": random_array(2, 1), "x": random_array(2, 3, 1)}
    check(parse_model(text, opset=8), inputs, device)


def test_nonzero_feeds_shapes_and_indices(device):
    model = parse_model("""g (float[N, M] x) => (int64[K, 2] places, float[K] values, float total, int64[1] count) {
        kept = Relu(x)
        found = NonZero(kept)
        places = Transpose(found)
        values = GatherND(x, places)
        total = ReduceSum <keepdims = 0> (values)
        count = Shape(values)
    }""")
    x = random_array(4, 5)
    engine = check_each(model, [{"x": value} for value in (x, -abs(x), abs(x), x[:1])], device)
    assert kinds(engine).count("ReadDims") == 1
    assert engine.run({"x": x[:0]})["places"].shape == (0, 2)


def test_axes_and_steps_that_come_as_inputs(device):
    model = parse_model("""g (float[3, N] x, int64[1] axes, int64[1] steps) => (float[] y)
                             <int64[1] first = {1}, int64[1] end = {9}> {
        cut = Slice(x, first, end, axes, steps)
        y = ReduceSum <keepdims = 0> (cut, axes)
    }""")
    runs = [
        {"x": random_array(3, size), "axes": np.array([axis]), "steps": np.array([step])}
        for size, axis, step in [(5, 0, 1), (5, 1, 2), (7, 1, 2), (7, -1, 1)]
    ]
    engine = check_each(model, runs, device)
    with pytest.raises(propfan.Error, match=r"Slice.*axis 2") as caught:
        engine.run(runs[0] | {"axes": np.array([2])})
    assert caught.value.code == "invalid_input"
    assert_close(engine.run(runs[0]), oracle(model, runs[0]))


def test_target_shape_of_unknown_length(device):
    model = parse_model("g (float[N, 6] x, int64[R] shape) => (float[] y) { y = Reshape(x, shape) }")
    shapes = [[-1], [0, 2, 3], [3, -1], [2, 0], [1, -1, 1, 2]]
    check_each(model, [{"x": random_array(2, 6), "shape": np.array(shape)} for shape in shapes], device)


def test_squeeze_without_axes_follows_the_sizes(device):
    model = parse_model("g (float[N, 1, M] x) => (float[] y) { y = Squeeze(x) }")
    check_each(model, [{"x": random_array(n, 1, m)} for n, m in [(2, 3), (1, 3), (1, 1)]], device)


def test_input_of_unknown_rank(device):
    model = parse_model("g (float[] x) => (float[] y) { y = MatMul(x, w) }", {"w": random_array(20, 30)})
    check_each(model, [{"x": random_array(*shape)} for shape in [(20,), (2, 3, 20)]], device)


def test_all_that_follows_an_unknown_rank_is_deferred_as_one(device):
    text = """g (float[] x, float[N] z, int64[1] axis) => (float[] y, float[N] free, float[] also) {
        free = Neg(z)
        product = MatMul(x, w)
        [middle] also = Relu(product)
        sum = ReduceSum <keepdims = 0> (also, axis)
        total = ReduceSum <keepdims = 0> (free)
        y = Add(sum, total)
    }"""
    model = parse_model(text, {"w": random_array(20, 30)})
    runs = [{"x": random_array(*shape), "z": random_array(2), "axis": np.array([0])} for shape in [(20,), (2, 3, 20)]]
    (layer,) = [layer for layer in check_each(model, runs, device).layers if layer.kind == "Deferred"]
    assert "middle" in layer.sources


def test_long_chain_of_unknown_ranks(device):
    nodes = [node("Squeeze" if i % 2 else "Tanh", f"v{i}", f"v{i + 1}") for i in range(100)]
    model = make_model(nodes, {"v0": (np.float32, ["N", "M"])}, {"v100": (np.float32, None)})
    check(model, {"v0": random_array(1, 3)}, device)


@pytest.mark.parametrize("body", ["t = Neg(x)  y = Mystery(t)", "t = Neg(x)  y = Neg(t)  unread = Mystery(t)"])
def test_unsupported_operator_after_an_unknown_rank_fails_the_build(body):
    with pytest.raises(propfan.Error, match=r"Mystery.*not supported"):
        propfan.build(parse_model(f"g (float[] x) => (float[] y) {{ {body} }}"), device="none")


def test_unsupported_operator_in_a_deferred_subgraph_fails_the_build():
    model = parse_model("""g (float[] x) => (float[] y) {
        y = Scan(x) <num_scan_inputs = 1, body = b (float[] p) => (float[] q) { [inner] q = Mystery(p) }>
    }""")
    with pytest.raises(propfan.Error, match=r"Scan.*Mystery \(node 'inner'\).*not supported"):
        propfan.build(model, device="none")


def test_loop_that_never_runs_keeps_the_sizes_of_its_items(device):
    model = parse_model("""g (int64 n, float[N, M] x) => (float[K, N, M] y) {
        last, y = Loop(n, "", x) <body = b (int64 i, bool go, float[N, M] v) => (bool again, float[] w, float[] item) {
            again = Identity(go)
            w = Neg(v)
            item = Abs(v)
        }>
    }""")
    engine = propfan.build(model, device=device)
    for n, shape in ((0, (2, 3)), (2, (1, 4)), (0, (5, 1))):
        assert engine.run({"n": np.array(n), "x": random_array(*shape)})["y"].shape == (n, *shape)


def test_loop_that_never_runs_makes_up_no_size(device):
    model = parse_model("""g (int64 n, float[K] x, int64[1] d) => (float[?, ?, ?] y) <int64[1] rest = {-1}> {
        y = Loop(n, "") <body = b (int64 i, bool go) => (bool again, float[?, ?] item) {
            again = Identity(go)
            sizes = Concat <axis = 0> (rest, d)
            item = Reshape(x, sizes)
        }>
    }""")
    check_each(model, [{"n": np.array(n), "x": random_array(6), "d": np.array([2])} for n in (0, 1, 0)], device)


def test_sequences_that_share_a_start_stay_apart(device):
    """Appending and erasing at the end copy nothing, so the versions of a list share their items."""
    model = parse_model(
        """g (int64 n, float[2] x) => (float[?, 2] all, float[?, 2] left, float[?, 2] right, float[?, 2] cut) {
          empty = SequenceEmpty()
          last, list = Loop(n, yes, x, empty) <body = b (int64 i, bool c, float[2] v, seq(float[2]) s)
              => (bool d, float[2] w, seq(float[2]) t) { d = Identity(c)  w = Add(v, x)  t = SequenceInsert(s, w) }>
          minus = Neg(x)
          a = SequenceInsert(list, x)
          b = SequenceInsert(list, minus)
          e = SequenceErase(list)
          f = SequenceInsert(e, minus)
          left = ConcatFromSequence<axis = 0, new_axis = 1>(a)
          right = ConcatFromSequence<axis = 0, new_axis = 1>(b)
          cut = ConcatFromSequence<axis = 0, new_axis = 1>(f)
          all = ConcatFromSequence<axis = 0, new_axis = 1>(list)
        }""",
        {"yes": np.bool_(True)},
    )
    check_each(model, [{"n": np.array(n), "x": np.float32([1, 2])} for n in (1, 700, 3)], device)


def test_an_empty_bag_of_embeddings_has_the_mean_0(device):
    text = """g (float[10, 5] table, int64[n] ids, int64[b, 1] starts, int64[b, 1] ends, int64 count) => (y) {
      y = Loop(count, yes) <body = bag (int64 i, bool c) => (bool d, float[5] mean) {
        d = Identity(c)  start = Gather(starts, i)  end = Gather(ends, i)  own = Slice(ids, start, end)
        rows = Gather(table, own)  mean = ReduceMean<axes = [0], keepdims = 0>(rows) }> }"""
    table, ids, offsets = random_array(10, 5), np.int64([1, 5, 4, 5, 9]), np.int64([[0], [0], [3], [5]])
    inputs = {"table": table, "ids": ids, "starts": offsets[:-1], "ends": offsets[1:], "count": np.array(3)}
    means = propfan.build(parse_model(text, {"yes": True}, 17), device=device).run(inputs)["y"]
    np.testing.assert_allclose(means, [np.zeros(5), table[ids[:3]].mean(0), table[ids[3:]].mean(0)], atol=1e-6)


@pytest.mark.parametrize("making", ["SequenceConstruct(x, x)", "SplitToSequence(x)"])
def test_the_body_of_a_sequence_map_reads_outer_values(device, making):
    text = f"""g (float[n, 3] x, float[3] shift, float gain) => (float[?, 3] y) {{
      items = {making}
      mapped = SequenceMap(items, gain) <body = b (float[] item, float factor) => (float[] result) {{
        scaled = Mul(item, factor)  moved = Add(scaled, shift)  result = Max(moved, floor) }}>
      y = ConcatFromSequence<axis = 0>(mapped) }}"""
    runs = [{"x": random_array(rows, 3), "shift": random_array(3), "gain": floats(2).reshape(())} for rows in (4, 1)]
    check_each(parse_model(text, {"floor": floats(-1)}), runs, device)


def test_a_sequence_map_waits_for_the_type_of_its_input(device):
    text = "g (seq(float[2]) x) => (y) { y = SequenceMap(x) <body = b (float[2] a) => (float[2] c) { c = Neg(a) }> }"
    model = parse_model(text)
    model.graph.input[0].ClearField("type")
    engine = propfan.build(model, device=device)
    with pytest.raises(propfan.Error, match="is float32, but must be one of: a sequence"):
        engine.run({"x": floats(1, 2)})
