"""ONNX's attention operators, and those and the fused layers of ONNX Runtime, with dynamic sizes."""

import functools

import numpy as np
import pytest

import propfan
from support import assert_close, make_model, node, node_model, oracle, random_array
from support.operators import Dynamic, check_operator, integers, randoms, run_operator

check_microsoft = functools.partial(check_operator, domain="com.microsoft")


def tokens(width, lengths=(5, 3)):
    """Two sequences of one length, then one of another."""
    return randoms((2, lengths[0], width), (1, lengths[1], width))


def cache(heads, size, lengths=(4, 0)):
    return randoms((2, heads, lengths[0], size), (1, heads, lengths[1], size))


def angles(pairs):
    table = random_array(20, pairs)
    return np.cos(table), np.sin(table)


@pytest.mark.parametrize("attributes", [{}, {"is_causal": 1}, {"is_causal": 1, "softcap": 1.5, "scale": 0.4}])
def test_grouped_attention_with_a_cache(device, attributes):
    operands = tokens(32), tokens(16), tokens(12), randoms((2, 1, 5, 9), (1, 1, 3, 3)), cache(2, 8), cache(2, 6)
    heads = {"q_num_heads": 4, "kv_num_heads": 2}
    check_operator(device, "Attention", *operands, outputs=3, opset=23, using="onnx", **heads, **attributes)


def test_causal_attention_to_more_keys_starts_at_the_first(device):
    q, k, v = cache(2, 8, (3, 4)), cache(2, 8, (7, 4)), cache(2, 8, (7, 4))
    check_operator(device, "Attention", q, k, v, is_causal=1, opset=23, using="onnx")


@pytest.mark.parametrize("attributes", [{}, {"interleaved": 1}, {"rotary_embedding_dim": 4}])
def test_rotary_embedding(device, attributes):
    tables = angles(attributes.get("rotary_embedding_dim", 8) // 2)
    positions = Dynamic(integers(0, 20, 2, 5), integers(0, 20, 1, 3))
    check_operator(device, "RotaryEmbedding", tokens(24), *tables, positions, num_heads=3, opset=23, **attributes)
    check_microsoft(device, "RotaryEmbedding", tokens(24), positions, *tables, num_heads=3, **attributes)


def test_rotary_embedding_from_an_offset(device):
    check_microsoft(device, "RotaryEmbedding", tokens(24), Dynamic([7], [0]), *angles(4))


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embedding_of_fewer_features_than_the_tables_have(device, interleaved):
    operands = tokens(24), Dynamic(integers(0, 20, 2, 5), integers(0, 20, 1, 3)), *angles(4)
    check_microsoft(device, "RotaryEmbedding", *operands, num_heads=3, rotary_embedding_dim=4, interleaved=interleaved)


def test_rotary_embedding_of_more_features_than_the_tables_have(device):
    operands = tokens(24), Dynamic([7], [0]), *angles(2)
    with pytest.raises(propfan.Error, match="needs 4 angles, but the tables have 2"):
        run_operator(device, "RotaryEmbedding", *operands, num_heads=3, rotary_embedding_dim=8, domain="com.microsoft")


def padding_mask(kind):
    return {
        "none": None,
        "ends": Dynamic(np.int32([5, 2]), np.int32([2])),
        "ends and starts": Dynamic(np.int32([5, 4, 0, 1]), np.int32([3, 1])),
        "keys": Dynamic(np.int32([[1, 1, 1, 0, 0], [1, 0, 1, 1, 1]]), np.int32([[1, 1, 0]])),
        "pairs": Dynamic(np.int32([np.tri(5), np.eye(5)]), np.int32([np.tri(3).T])),
    }[kind]


@pytest.mark.parametrize("mask", ["none", "ends", "ends and starts", "keys", "pairs"])
def test_attention_with_its_own_projection(device, mask):
    operands = tokens(6), random_array(6, 40) / 3, random_array(40), padding_mask(mask)
    check_microsoft(device, "Attention", *operands, num_heads=2, qkv_hidden_sizes=[16, 16, 8])


def test_head_size_that_follows_from_dynamic_weights(device):
    weights, bias = randoms((16, 48), (16, 24)), randoms((48,), (24,))
    check_microsoft(device, "Attention", tokens(16), weights, bias, num_heads=2, atol=1e-4)


def test_unidirectional_attention_with_a_past(device):
    past = randoms((2, 2, 2, 4, 8), (2, 1, 2, 1, 8))
    operands = tokens(16), random_array(16, 48) / 4, random_array(48), None, past
    check_microsoft(device, "Attention", *operands, num_heads=2, unidirectional=1, outputs=2)


@pytest.mark.parametrize("mask", ["none", "ends", "keys"])
def test_multi_head_attention(device, mask):
    bias = randoms((1, 2, 4, 5), (1, 2, 6, 3))
    operands = tokens(16, (4, 6)), tokens(16), tokens(8), random_array(40), padding_mask(mask), bias
    check_microsoft(device, "MultiHeadAttention", *operands, num_heads=2)


def test_multi_head_attention_with_a_past(device):
    operands = tokens(16), tokens(16), tokens(16), None, None, None, cache(2, 8, (4, 1)), cache(2, 8, (4, 1))
    check_microsoft(device, "MultiHeadAttention", *operands, num_heads=2, unidirectional=1, outputs=3)


@pytest.mark.parametrize("past", [0, 2])
def test_unidirectional_attention_with_other_numbers_of_keys_than_queries(device, past):
    def sequences(*lengths):
        return randoms(*((2, length, 16) for length in lengths))

    caches = [None] * 3 + [randoms(*[(2, 2, past, 8)] * 4) for _ in range(2)] if past else []
    operands = sequences(1, 3, 4, 3), sequences(4, 5, 2, 3), sequences(4, 5, 2, 3), *caches
    check_microsoft(device, "MultiHeadAttention", *operands, num_heads=2, unidirectional=1, outputs=3 if past else 1)


def test_multi_head_attention_to_cached_keys(device):
    operands = tokens(16), cache(2, 8, (4, 7)), cache(2, 8, (4, 7)), random_array(48)
    check_microsoft(device, "MultiHeadAttention", *operands, num_heads=2)


@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"do_rotary": 1},
        {"do_rotary": 1, "rotary_interleaved": 1},
        {"local_window_size": 2},
        {"softcap": 1.0},
        {"smooth_softmax": 1},
    ],
)
@pytest.mark.parametrize("packed", [False, True])
def test_group_query_attention_for_a_prompt_then_tokens(device, attributes, packed):
    def steps(width):
        return randoms((2, 5, width), (2, 1, width), (1, 3, width))

    def past():
        return randoms((2, 2, 0, 16), (2, 2, 6, 16), (1, 2, 4, 16))

    parts = (steps(128), None, None) if packed else (steps(64), steps(32), steps(32))
    last = Dynamic(np.int32([4, 4]), np.int32([6, 3]), np.int32([6]))
    total = Dynamic(np.int32(5), np.int32(7), np.int32(7))
    operands = *parts, past(), past(), last, total, *(angles(8) if "do_rotary" in attributes else ())
    check_microsoft(device, "GroupQueryAttention", *operands, num_heads=4, kv_num_heads=2, outputs=3, **attributes)


@pytest.mark.parametrize("attributes", [{}, {"do_rotary": 1}, {"local_window_size": 2}])
@pytest.mark.parametrize("is_constant", [False, True])
def test_group_query_attention_on_the_cache_of_another_layer(device, attributes, is_constant):
    def nothing():
        return np.zeros((2, 0, 32), np.float32) if is_constant else randoms((2, 0, 32), (2, 0, 32), (2, 1, 32))

    def filled():
        return randoms((2, 2, 5, 16), (2, 2, 6, 16), (2, 2, 9, 16))

    last = Dynamic(np.int32([4, 4]), np.int32([5, 3]), np.int32([6, 2]))
    total = Dynamic(np.int32(5), np.int32(6), np.int32(7))
    operands = randoms((2, 5, 64), (2, 1, 64), (2, 1, 64)), nothing(), nothing(), filled(), filled(), last, total
    operands += angles(8) if "do_rotary" in attributes else ()
    check_microsoft(device, "GroupQueryAttention", *operands, num_heads=4, kv_num_heads=2, outputs=3, **attributes)


def test_group_query_attention_with_position_ids(device):
    parts = [randoms((2, 3, 16), (2, 1, 16), (1, 2, 16)) for _ in range(3)]
    caches = [randoms((2, 1, 0, 16), (2, 1, 3, 16), (1, 1, 4, 16)) for _ in range(2)]
    last = Dynamic(np.int32([2, 2]), np.int32([3, 3]), np.int32([5]))
    total = Dynamic(np.int32(3), np.int32(4), np.int32(6))
    operands = *parts, *caches, last, total, *angles(8), Dynamic([[5, 1, 9], [2, 8, 3]], [[7], [4]], [[11, 6]])
    check_microsoft(device, "GroupQueryAttention", *operands, num_heads=1, kv_num_heads=1, do_rotary=1, outputs=3)


def test_a_shared_buffer_is_reported_as_unsupported(device):
    with pytest.raises(propfan.Error, match="buffer") as error:
        operands = tokens(16), random_array(16, 48)
        run_operator(device, "Attention", *operands, num_heads=2, past_present_share_buffer=1, domain="com.microsoft")
    assert error.value.code == "unsupported"


def test_norms_with_a_skip(device):
    vectors = [random_array(8) for _ in range(3)]
    outputs = ["y", "", "", "sum"]
    check_microsoft(device, "SkipLayerNormalization", tokens(8), tokens(8), *vectors, outputs=outputs)
    check_microsoft(device, "SkipSimplifiedLayerNormalization", tokens(8), tokens(8), *vectors[:2], outputs=outputs)
    check_operator(device, "SimplifiedLayerNormalization", tokens(8), vectors[0])


def test_statistics_of_a_norm_with_a_skip(device):
    def expected(x, skip):
        total = x + skip
        mean, inverse = total.mean(-1, keepdims=True), 1 / np.sqrt(total.var(-1, keepdims=True) + np.float32(0.5))
        return (total - mean) * inverse, mean, inverse

    operands = tokens(8), tokens(8), np.ones(8, np.float32)
    check_microsoft(device, "SkipLayerNormalization", *operands, outputs=3, epsilon=0.5, using=expected)


def test_embedding_with_a_norm(device):
    ids, segments = (
        Dynamic(*(integers(0, high, *shape, dtype=np.int32) for shape in ((2, 5), (1, 3)))) for high in (9, 2)
    )
    tables = random_array(9, 8), random_array(6, 8), random_array(2, 8), random_array(8), random_array(8)
    check_microsoft(device, "EmbedLayerNormalization", ids, segments, *tables, padding_mask("keys"), outputs=3)


@pytest.mark.parametrize(
    ("op_type", "biases"), [("Gelu", 0), ("QuickGelu", 0), ("FastGelu", 0), ("FastGelu", 1), ("BiasGelu", 1)]
)
def test_the_gelu_family(device, op_type, biases):
    check_microsoft(device, op_type, tokens(8), *[random_array(8)] * biases)


def test_fused_matmul(device):
    check_microsoft(device, "FusedMatMul", tokens(8), tokens(8, (4, 2)), transB=1, alpha=0.5)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("with_zero_points", [False, True])
def test_matmul_with_packed_weights(device, bits, with_zero_points):
    depth, columns, blocks = 80, 6, 3
    packed = integers(0, 256, columns, blocks, 32 * bits // 8, dtype=np.uint8)
    zero_points = integers(0, 256, columns, -(-blocks * bits // 8), dtype=np.uint8) if with_zero_points else None
    operands = tokens(depth), packed, random_array(columns, blocks) / 2**bits, zero_points, None, random_array(columns)
    check_microsoft(device, "MatMulNBits", *operands, K=depth, N=columns, bits=bits, block_size=32)


@pytest.mark.parametrize("with_zero_points", [False, True])
def test_packed_weights_whose_rows_name_their_blocks(device, with_zero_points):
    depth, columns, blocks = 128, 6, 4
    packed = integers(0, 256, columns, blocks, 16, dtype=np.uint8)
    zero_points = integers(0, 256, columns, blocks // 2, dtype=np.uint8) if with_zero_points else None
    owners = integers(0, blocks, depth, dtype=np.int32)
    scales = random_array(columns, blocks) / 16

    def codes(pairs):
        return np.stack([pairs & 15, pairs >> 4], -1).reshape(columns, -1).astype(np.float32)

    def with_zeros(x):
        return x @ ((codes(packed) - codes(zero_points)[:, owners]) * scales[:, owners]).T

    # Given both, ONNX Runtime takes every zero point to be 8.
    using = with_zeros if with_zero_points else "onnxruntime"
    operands = tokens(depth), packed, scales, zero_points, owners
    check_microsoft(device, "MatMulNBits", *operands, K=depth, N=columns, bits=4, block_size=32, using=using)


@pytest.mark.parametrize("softcap", [0.0, 5.0])
def test_a_query_that_sees_no_key_gives_zeros(device, softcap):
    seen = np.tri(5, dtype=bool)
    seen[:, :2] = False
    inputs = {name: random_array(2, 2, 5, 16) for name in "qkv"} | {"seen": seen}
    model = node_model("Attention", inputs, opset=23, softcap=softcap)
    result = propfan.build(model, device=device).run(inputs)["y"]
    assert not result[:, :, :2].any()
    assert_close(result[:, :, 2:], oracle(model, inputs)["y"][:, :, 2:])


@pytest.mark.parametrize("queries", [1, 3])
def test_causal_queries_stand_at_the_end_of_each_sequence(device, queries):
    q, (k, v) = random_array(2, 2, queries, 16), random_array(2, 2, 2, 8, 16)
    inputs = {"q": q, "k": k, "v": v, "lengths": np.array([5, 8])}
    attention = node("Attention", ["q", "k", "v", "", "", "", "lengths"], ["y"], is_causal=1)
    result = propfan.build(make_model([attention], inputs, ["y"], opset=24), device=device).run(inputs)["y"]
    ends = inputs["lengths"][:, None, None, None] - queries + np.arange(queries)[:, None]
    weights = np.exp(q @ k.swapaxes(2, 3) / 4) * (np.arange(8) <= ends)
    assert_close(result, weights / weights.sum(-1, keepdims=True) @ v)
