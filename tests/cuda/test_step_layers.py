"""What the GPU fuses in a decoder's step, and in which types."""

import numpy as np
import onnx
import pytest

import propfan
from support import decoders, oracle, relative_error
from support.decoders import CACHES, GROUPS, HEADS, MASK, Writer, conversation
from support.emulator import use_device

pytestmark = pytest.mark.parametrize("device", ["emulator", "cuda"])

HEAD = 64
WIDTH = HEADS * HEAD
FLOAT = onnx.TensorProto.FLOAT


@pytest.fixture(autouse=True)
def real_heads(monkeypatch):
    monkeypatch.setattr(decoders, "HEAD", HEAD)
    monkeypatch.setattr(decoders, "WIDTH", WIDTH)


def step_times(model, device, counts=(5, 1), padding=(0,), bound=5e-3, past=0, **options):
    """Checks each run against ONNX Runtime, and gives the profile of the last."""
    dtype = onnx.helper.tensor_dtype_to_np_dtype(model.graph.output[0].type.tensor_type.elem_type)
    caches = {f"past_key_values.{name}": np.zeros((len(padding), GROUPS, past, HEAD), dtype) for name in CACHES}
    with use_device(device) as name:
        context = propfan.build(model, device=name, tuning="never", **options).make_context()
        context.carry_cache()
        is_static = any(port.name == "length" for port in model.graph.input)
        for inputs in (decoders.static_conversation if is_static else conversation)(counts, padding):
            times = context.profile(inputs, runs=1)
            expected = oracle(model, inputs | caches)
            caches = {f"past_key_values.{name}": expected[f"present.{name}"] for name in CACHES}
            assert relative_error(context.run(inputs)["logits"], expected["logits"]) < bound
    return times


def attention_types(times):
    details = [time.layer.detail for time in times if time.layer.kind == "CachedAttention"]
    return [detail.split(" -> ")[1].split("[")[0] for detail in details]


def normed(centre, by_head=True):
    """Queries and keys go through a norm, as in Qwen3, and then a rotary embedding."""
    w = Writer()
    past = w.size("past_key_values.0.key", 2)
    positions = w.Range(past, w.Add(past, w.size("input_ids", 1)), 1)
    cosines, sines = (
        w.Gather(turn(np.outer(np.arange(20), np.arange(HEAD) % 32)), positions) for turn in (np.cos, np.sin)
    )
    mask = decoders.padding_mask(w)

    def norm(x, width):
        return (w.LayerNormalization if centre else w.RMSNormalization)(x, 1 + w.random(width, gain=0.2))

    def turned(x, count):
        x = w.dense(x, count * HEAD)
        x = w.Reshape(x if by_head else norm(x, count * HEAD), [0, 0, count, HEAD])
        x = w.Transpose(norm(x, HEAD) if by_head else x, perm=[0, 2, 1, 3])
        swapped = w.Concat(w.Neg(w.Slice(x, [HEAD // 2], [HEAD], [3])), w.Slice(x, [0], [HEAD // 2], [3]), axis=3)
        return w.Add(w.Mul(x, cosines), w.Mul(swapped, sines))

    def attention(x, past, present):
        new = turned(x, GROUPS), w.heads(x, GROUPS)
        k, v = (w.Concat(past[i], new[i], axis=2, outputs=[present[i]]) for i in range(2))
        return w.attend(turned(x, HEADS), k, v, mask)

    w.layers(attention)
    return w.model(MASK)


def between_attentions(times):
    kinds = [time.layer.kind for time in times]
    first = kinds.index("CachedAttention") + 1
    return kinds[first : kinds.index("CachedAttention", first)]


@pytest.mark.parametrize(
    ("centre", "counts", "padding"), [(False, (5, 1, 1), (0,)), (True, (5, 3), (0, 2))], ids=["rms", "centred"]
)
def test_norms_of_heads_are_part_of_attention(device, centre, counts, padding):
    times = step_times(normed(centre), device, counts, padding, precision="fp16")
    assert between_attentions(times) == ["MatMul", "MatMul"]


def test_norms_of_all_heads_together_are_not(device):
    assert "Fused" in between_attentions(step_times(normed(False, by_head=False), device, precision="fp16"))


def promoted(has_wide_weights, gain=1):
    """As TorchScript exports a model in float16: its mask is float32, and so is all that follows from that."""
    w = Writer(np.float16)
    mask = w.Cast(decoders.padding_mask(w), to=FLOAT)
    x = w.Gather(w.random(decoders.TOKENS, WIDTH), "input_ids")
    for names in (CACHES[:2], CACHES[2:]):
        k, v = (
            w.Concat(f"past_key_values.{name}", w.heads(x, GROUPS), axis=2, outputs=[f"present.{name}"])
            for name in names
        )
        k, v = (w.Expand(w.Unsqueeze(each, [2]), [1, 1, HEADS // GROUPS, 1, 1]) for each in (k, v))
        k, v = (w.Reshape(each, [0, HEADS, -1, HEAD]) for each in (k, v))
        scores = w.MatMul(w.Mul(w.heads(x, HEADS), HEAD**-0.5), w.Transpose(k, perm=[0, 1, 3, 2]))
        weights = w.Softmax(w.Add(w.Cast(scores, to=FLOAT), mask), axis=-1)
        mixed = w.MatMul(w.Where(w.IsNaN(weights), np.float32(0), weights), w.Cast(v, to=FLOAT), name=f"mix {names[0]}")
        projection = w.random(WIDTH, WIDTH, gain=gain * WIDTH**-0.5)
        projection = np.float32(projection if has_wide_weights else np.float16(projection))
        x = w.Add(w.Cast(x, to=FLOAT), w.MatMul(w.merged(mixed), projection))
        x = w.floats(x if gain == 1 else w.LpNormalization(x))
    w.dense(x, decoders.TOKENS, outputs=["logits"])
    return w.model(MASK)


@pytest.mark.parametrize(
    ("options", "has_wide_weights", "types", "weight_bytes"),
    [
        ({"precision": "fp16"}, False, ["float16", "float16"], 2),
        ({}, False, ["float16", "float16"], 2),
        ({}, True, ["float16", "float16"], 4),
        ({"node_precisions": {"mix 0.*": "fp32"}}, False, ["float32", "float16"], 4),
    ],
    ids=["fp16", "by default", "wide weights", "pinned"],
)
def test_attention_that_the_exporter_has_promoted(device, options, has_wide_weights, types, weight_bytes):
    times = step_times(promoted(has_wide_weights), device, **options)
    assert attention_types(times) == types
    projection = next(time for time in times if f"by [{WIDTH}, {WIDTH}]" in time.layer.detail)
    assert projection.bytes // WIDTH**2 == weight_bytes


def test_a_promoted_product_whose_result_is_beyond_float16_stays_right(device):
    model = promoted(False, gain=1e5)
    caches = {f"past_key_values.{name}": np.zeros((1, GROUPS, 0, HEAD), np.float16) for name in CACHES}
    inputs = next(iter(conversation((5,), (0,)))) | caches
    with use_device(device) as name:
        logits = propfan.build(model, device=name, tuning="never").run(inputs)["logits"]
    assert relative_error(logits, oracle(model, inputs)["logits"]) < 5e-3


def test_a_soft_cap_leaves_attention_in_16_bits(device):
    times = step_times(decoders.group_query(np.float16, softcap=2.0), device)
    assert attention_types(times) == ["float16", "float16"]
    assert between_attentions(times) == ["MatMul", "MatMul"]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(
    ("make", "past", "padding"),
    [
        (decoders.windowed, 0, (0, 3)),
        (lambda dtype: decoders.windowed(dtype, form="sinks"), 0, (0, 3)),
        (lambda dtype: decoders.group_query(dtype, sliding=(12, 12)), 12, (0, 0)),
        (lambda dtype: decoders.group_query(dtype, sinks=True), 0, (0, 0)),
        (decoders.static_cache, 40, (0, 0)),
    ],
    ids=["cut", "cut, with sinks", "sliding", "head_sink", "static"],
)
def test_other_caches_and_sinks_keep_half_precision(device, make, past, padding, dtype):
    times = step_times(make(dtype), device, (10, 1, 1, 1, 1), padding, bound=1e-2, past=past, precision="fp16")
    assert attention_types(times) == ["float16"] * decoders.LAYERS
