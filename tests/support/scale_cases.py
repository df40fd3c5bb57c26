"""Operators at a usual size, or some times that. Each case gives a model and its inputs."""

import numpy as np

from onnxruntime_cases.quantised import encoding, weights
from onnxruntime_cases.table import Case, real, whole
from support.models import parse_model, random_array
from support.operators import Dynamic, operator_model

WIDTH = 768


def boxes(count, side, largest):
    corners = np.random.default_rng(0).uniform(0, side - largest, (count, 2))
    return np.hstack([corners, corners + np.random.default_rng(1).uniform(7, largest, (count, 2))]).astype(np.float32)


def roi_align(times):
    regions = boxes(100 * times, 50, 28)
    regions[0] = 0, 0, 84, 50
    graph = """g (float[1, 256, 50, 84] x, float[n, 4] r, int64[n] i) => (y) {
        y = RoiAlign<output_height = 7, output_width = 7>(x, r, i) }"""
    return parse_model(graph), {"x": random_array(1, 256, 50, 84), "r": regions, "i": np.zeros(len(regions), np.int64)}


def suppression(times):
    graph = "g (float[1, n, 4] b, float[1, 80, n] s) => (y) { y = NonMaxSuppression(b, s, most, overlap) }"
    model = parse_model(graph, {"most": [100], "overlap": np.float32([0.5])})
    return model, {"b": boxes(8400 * times, 640, 64)[None], "s": random_array(1, 80, 8400 * times)}


def attention(times):
    port = "float[1, 1, n, 64]"
    model = parse_model(
        f"g ({port} q, {port} k, {port} v) => (y) {{ y = Attention<is_causal = 1>(q, k, v) }}", opset=23
    )
    return model, {name: random_array(1, 1, 2048 * times, 64) for name in "qkv"}


def fourier(times):
    model = parse_model("g (float[8, n, 1] x) => (y) { y = DFT<axis = 1>(x) }", opset=17)
    return model, {"x": random_array(8, 16001 * times, 1)}


def appending(times):
    graph = """g (int64 n, float[64] x) => (y) { empty = SequenceEmpty()
        all = Loop(n, , empty) <body = b (int64 i, bool c, seq(float[64]) s) => (bool d, seq(float[64]) t) {
          d = Identity(c)  f = Cast<to = 1>(i)  v = Add(x, f)  t = SequenceInsert(s, v) }>
        y = ConcatFromSequence<axis = 0>(all) }"""
    return parse_model(graph), {"n": np.array(2000 * times), "x": random_array(64)}


def spectrogram(times):
    model = parse_model("g (float[1, n] x) => (y) { y = STFT(x, hop, , size) }", {"hop": 160, "size": 400}, 17)
    return model, {"x": random_array(1, 480_000 * times)}


def microsoft(operator, outputs=(), **given):
    model, runs = Case(f"com.microsoft.{operator}", "", given, outputs).model()
    return model, runs[0]


def plugin(operator, *operands, **attributes):
    model, runs = operator_model(operator, *operands, domain="trt", **attributes)
    return model, runs[0]


def given(*shape):
    return Dynamic(real(*shape))


def given_codes(*shape):
    return Dynamic(weights(*shape))


def gather_blocks(times):
    table = {"data": weights(32000, WIDTH // 2), "scales": real(32000, WIDTH // 32), "block_size": 32}
    return microsoft("GatherBlockQuantized", indices=Dynamic(whole(0, 32000, 2048 * times)), **table)


def nf4_product(times):
    matrix = {"B": weights(WIDTH**2 // 2), "absmax": real(WIDTH**2 // 64), "K": WIDTH, "N": WIDTH}
    return microsoft("MatMulBnb4", A=given(512 * times, WIDTH), block_size=64, quant_type=1, **matrix)


def quantised_lstm(times):
    matrices = {}
    for name in "WR":
        matrices |= {name: weights(1, 256, 1024, dtype=np.int8), f"{name}_scale": np.float32([1e-3])}
        matrices[f"{name}_zero_point"] = np.int8([0])
    return microsoft("DynamicQuantizeLSTM", X=given(500 * times, 1, 256), hidden_size=256, **matrices)


def quantised_attention(times):
    layer = {"weight": weights(WIDTH, 3 * WIDTH), "bias": real(3 * WIDTH), "num_heads": 12}
    layer |= encoding("input", 0.01) | encoding("weight", 1e-3)
    return microsoft("QAttention", input=given_codes(4 * times, 128, WIDTH), **layer)


def quantised_embedding(times):
    shapes = {"word_embedding": (30522, WIDTH), "position_embedding": (512, WIDTH), "gamma": (WIDTH,), "beta": (WIDTH,)}
    tables = {f"{name}_quant": weights(*shape) for name, shape in shapes.items()}
    for name in shapes:
        tables |= encoding(name, 0.01)
    tokens = Dynamic(whole(0, 30522, 8 * times, 128))
    return microsoft("QEmbedLayerNormalization", ("mask_index_out",), input_ids=tokens, **tables)


def quantised_pool(times):
    codes = encoding("x", 0.03) | encoding("y", 0.02)
    return microsoft("QLinearAveragePool", X=given_codes(4 * times, 64, 56, 56), kernel_shape=[3, 3], **codes)


def quantised_softmax(times):
    codes = {"X_scale": np.float32(0.02), "x_zero_point": np.uint8(3)} | encoding("y", 1 / 256)
    return microsoft("QLinearSoftmax", X=given_codes(1000 * times, 1000), opset=13, **codes)


def fused_conv(times):
    return microsoft("FusedConv", X=given(4 * times, 64, 56, 56), W=real(64, 64, 3, 3), activation="Relu")


def channels_last_conv(times):
    return microsoft("NhwcConv", X=given(4 * times, 56, 56, 64), W=real(64, 3, 3, 64))


def fused_gemm(times):
    return microsoft("FusedGemm", A=given(512 * times, WIDTH), B=real(WIDTH, WIDTH), activation="Relu")


def group_norm(times):
    return microsoft("GroupNorm", X=given(times, 64, 64, 320), gamma=real(320), beta=real(320), groups=32, activation=1)


def group_query(times):
    tokens = 512 * times
    heads = {"query": given(1, tokens, 512), "key": given(1, tokens, 128), "value": given(1, tokens, 128)}
    lengths = {"seqlens_k": Dynamic(np.int32([tokens - 1])), "total_sequence_length": Dynamic(np.int32(tokens))}
    return microsoft("GroupQueryAttention", num_heads=8, kv_num_heads=2, **heads, **lengths)


def experts(times):
    matrices = {f"fc{i}_experts_weights": weights(16, WIDTH, WIDTH // 2) for i in (1, 2)}
    matrices |= {f"fc{i}_scales": real(16, WIDTH, WIDTH // 32) for i in (1, 2)}
    return microsoft("QMoE", input=given(512 * times, WIDTH), router_probs=given(512 * times, 16), k=2, **matrices)


def detections(times):
    count = 8400 * times
    return boxes(count, 640, 64)[None], Dynamic(np.random.default_rng(0).random((1, count, 80), np.float32) ** 50)


def efficient_nms(times):
    corners, scores = detections(times)
    limits = {"score_threshold": 0.25, "iou_threshold": 0.5, "max_output_boxes": 100}
    return plugin("EfficientNMS_TRT", Dynamic(corners), scores, outputs=4, **limits)


def batched_nms(times):
    corners, scores = detections(times)
    limits = {"numClasses": 80, "topK": 1000, "keepTopK": 100, "scoreThreshold": 0.25, "iouThreshold": 0.5}
    return plugin("BatchedNMSDynamic_TRT", Dynamic(corners[:, :, None] / 640), scores, outputs=4, **limits)


def grid_sampler(times):
    return plugin("grid_sampler", given(times, 64, 128, 128), Dynamic(real(times, 128, 128, 2) / 2))


def deformable_conv(times):
    maps = (given(times, channels, 64, 64) for channels in (64, 18, 9))
    return plugin("ModulatedDeformConv2d", *maps, real(64, 64, 3, 3), padding=[1, 1])


def deformable_attention(times):
    sides, queries = np.int64([64, 32, 16, 8]), 900 * times
    levels = np.stack([sides, sides], 1), np.cumsum(sides**2) - sides**2
    points = Dynamic(abs(real(1, queries, 8, 4, 4, 2)) / 3), given(1, queries, 8, 4, 4)
    return plugin("MultiscaleDeformableAttnPlugin_TRT", given(1, (sides**2).sum(), 8, 32), *levels, *points)


def fp8(times):
    graph = "g (float[n, 768] x) => (y) { q = trt.TRT_FP8QuantizeLinear(x, s)  y = trt.TRT_FP8DequantizeLinear(q, s) }"
    return parse_model(graph, {"s": np.float32(0.1)}, {"": 21, "trt": 1}), {"x": real(1024 * times, WIDTH)}


CASES = (
    *(roi_align, suppression, attention, fourier, appending, spectrogram),
    *(gather_blocks, nf4_product, quantised_lstm, quantised_attention, quantised_embedding, quantised_pool),
    *(quantised_softmax, fused_conv, channels_last_conv, fused_gemm, group_norm, group_query, experts),
    *(efficient_nms, batched_nms, grid_sampler, deformable_conv, deformable_attention, fp8),
)
