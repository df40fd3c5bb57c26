"""The GPU's kernel for attention on a cache that grows in place, at awkward sizes."""

import numpy as np
import pytest

import propfan
from support import oracle, parse_model, random_array, relative_error
from support.emulator import use_device

# The emulator compiles the kernel, and runs only its generated code.
pytestmark = pytest.mark.parametrize("device", ["emulator", "cuda"])


def layer(heads, groups, depth, rotates, window=None):
    """With a window, the cache slides and each head has a sink."""
    cache = f"[n, {groups}, past, {depth}]"
    present = f"[n, {groups}, total, {depth}]"
    attributes = f"num_heads = {heads}, kv_num_heads = {groups}, do_rotary = {int(rotates)}"
    extras = ", cosines, sines" if rotates else ""
    if window:
        attributes += f", local_window_size = {window}, sliding_window_cache = 1"
        extras += ', "", "", sinks'
    graph = f"""g (float[n, s, {(heads + 2 * groups) * depth}] x, int64[n, total] seen,
                   float{cache} pk, float{cache} pv)
        => (float[n, s, {heads * depth}] y, float{present} k, float{present} v) {{
      count = ReduceSum<keepdims = 0>(seen, one)  before = Sub(count, one)  last = Cast<to = 6>(before)
      shape = Shape<start = 1>(seen)  size = Squeeze(shape)  total = Cast<to = 6>(size)
      y, k, v = com.microsoft.GroupQueryAttention<{attributes}>
          (x, "", "", pk, pv, last, total {extras})
    }}"""
    angles = random_array(4200, depth // 2)
    constants = {"one": np.array([1]), "cosines": np.cos(angles), "sines": np.sin(angles)}
    constants["sinks"] = np.float32(np.linspace(4, 9, heads))
    return parse_model(graph, constants, {"": 21, "com.microsoft": 1})


@pytest.mark.parametrize(
    ("heads", "groups", "depth", "rotates", "batch", "past", "precision", "window"),
    [
        (8, 2, 64, True, 1, 254, "fp16", None),
        (8, 2, 64, True, 1, 4095, "fp16", None),
        (18, 2, 128, True, 1, 700, "bf16", None),
        (3, 3, 40, False, 5, 1100, "fp16", None),
        (2, 1, 256, True, 1, 333, "fp16", None),
        (6, 2, 80, True, 1, 600, "model", None),
        (2, 2, 8, False, 3, 31, "model", None),
        (8, 2, 64, True, 3, 128, "fp16", 128),
        (18, 2, 64, True, 1, 1500, "fp16", 1497),
        (6, 2, 80, True, 1, 600, "model", 600),
    ],
)
def test_steps_agree_with_onnxruntime(device, heads, groups, depth, rotates, batch, past, precision, window):
    model = layer(heads, groups, depth, rotates, window)
    caches = {name: random_array(batch, groups, past, depth) for name in ("pk", "pv")}
    with use_device(device) as name:
        context = propfan.build(model, device=name, precision=precision, tuning="never").make_context()
        for port, output in zip(caches, "kv", strict=True):
            context.bind(port, caches[port])
            context.carry(output, port)
        # ONNX Runtime takes several new rows only for one sequence.
        for added in [1, 1, 13, 1] if batch == 1 else [1, 1, 1]:
            past += added
            inputs = {
                "x": random_array(batch, added, (heads + 2 * groups) * depth),
                "seen": np.ones((batch, past), np.int64),
            }
            expected = oracle(model, inputs | caches)
            caches = {"pk": expected["k"], "pv": expected["v"]}
            bound = {"fp16": 2e-3, "bf16": 2e-2, "model": 1e-5}[precision]
            assert relative_error(context.run(inputs)["y"], expected["y"]) < bound
        inputs["seen"] = np.ones((batch, past + 1), np.int64)
        kinds = [time.layer.kind for time in context.profile(inputs, runs=1)]
        assert "CachedAttention" in kinds
