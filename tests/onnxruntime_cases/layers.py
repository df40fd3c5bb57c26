"""Norms, embeddings, activations, and the operators that ONNX has dropped or took up later."""

import numpy as np

from onnxruntime_cases.table import evaluate, in_half, int32s, real, reals, tokens, vary, whole, wholes
from support.operators import Dynamic


def norms():
    base = {"X": tokens(4, 8), "scale": real(8)}
    changes = {
        "statistics": {"epsilon": 0.5, "stash_type": 1, "outputs": ["inv_std_var"]},
        "two axes": {"axis": 2, "scale": real(4, 8), "outputs": ["inv_std_var"]},
        "a scale that broadcasts": {"axis": -2},
        "a scale for each row": {"scale": real(4, 8)},
        "half": in_half(base) | {"outputs": ["inv_std_var"]},
        "double": {"X": tokens(8, dtype=np.float64), "scale": real(8, dtype=np.float64)},
    }
    cases = vary("SimplifiedLayerNormalization", base, changes)
    base = {"input": tokens(8), "skip": tokens(8), "gamma": real(8)}
    everything = {"bias": real(8), "epsilon": 0.5, "outputs": ["mean", "inv_std_var", "input_skip_bias_sum"]}
    changes = {
        "everything": everything,
        "the sum": {"outputs": ["input_skip_bias_sum"]},
        "a skip for all sequences": {"skip": reals((1, 5, 8), (1, 3, 8))},
        "a skip of two axes": {"skip": reals((5, 8), (3, 8))},
        "rows": {"input": reals((5, 8), (3, 8)), "skip": reals((5, 8), (3, 8))} | everything,
        "half": in_half(base | everything),
    }
    cases += vary("SkipSimplifiedLayerNormalization", base, changes)
    return cases + vary("SkipLayerNormalization", base, changes | {"beta": {"beta": real(8), "bias": real(8)}})


def group_norm(X, gamma, beta, groups, activation, channels_last=1, epsilon=1e-5, skip=None, bias=0):
    x = X if channels_last else np.moveaxis(X, 1, -1)
    if skip is not None:
        x = x + bias + (skip[:, None, None] if skip.ndim == 2 else skip if channels_last else np.moveaxis(skip, 1, -1))
    runs = x.astype(np.float64).reshape(len(x), -1, groups, x.shape[-1] // groups)
    y = (runs - runs.mean((1, 3), keepdims=True)) / np.sqrt(runs.var((1, 3), keepdims=True) + epsilon)
    y = y.reshape(x.shape) * gamma + beta
    y = y / (1 + np.exp(-y)) if activation else y
    return [(each if channels_last else np.moveaxis(each, -1, 1)).astype(X.dtype) for each in (y, x)]


def group_norms():
    last, first = ((2, 3, 4, 6), (1, 5, 2, 6)), ((2, 6, 3, 4), (1, 6, 5, 2))
    base = {"X": reals(*last), "gamma": real(6), "beta": real(6), "groups": 2, "activation": 0, "expected": group_norm}
    changes = {
        "silu": {"activation": 1, "epsilon": 0.5},
        "channels first": {"X": reals(*first), "channels_last": 0},
        "half with a float32 gamma": {"X": reals(*last, dtype=np.float16), "tolerance": 1e-2},
    }
    skips = {
        "silu": changes["silu"] | {"bias": real(6), "outputs": ["S"]},
        "channels first": changes["channels first"] | {"skip": reals(*first), "outputs": ["S"]},
        "a skip for each channel": {"skip": reals((2, 6), (1, 6))},
        "a skip of one pixel": {"skip": reals((2, 1, 1, 6), (1, 1, 1, 6))},
    }
    return vary("GroupNorm", base, changes) + vary("SkipGroupNorm", base | {"skip": reals(*last)}, skips)


def embeddings():
    ids = {"input_ids": wholes(0, 9, (2, 5), (1, 3))}
    segments = {"segment_ids": wholes(0, 2, (2, 5), (1, 3))}
    mask = {"mask": int32s([[1, 1, 1, 0, 0], [0, 2, 1, 0, 1]], [[1, 1, 0]]), "epsilon": 0.5}
    tables = {"word_embedding": real(9, 8), "position_embedding": real(6, 8), "gamma": real(8), "beta": real(8)}
    changes = {
        "segments": segments | {"segment_embedding": real(2, 8), "outputs": ["mask_index", "embedding_sum"]},
        "mask": mask | {"mask_index_type": 1, "outputs": ["mask_index"]},
        "no mask index": {"mask_index_type": 0, "outputs": ["embedding_sum"]},
        "positions": {"position_ids": wholes(0, 6, (2, 5), (1, 3))},
        "positions for all sequences": {"position_ids": wholes(0, 6, (1, 5), (1, 3))},
    }
    cases = vary("EmbedLayerNormalization", ids | tables | {"outputs": ["mask_index"]}, changes)

    def coded(name, *shape, suffix="_quant", dtype=np.uint8):
        low = np.iinfo(dtype).min
        return {
            name + suffix: whole(low, low + 256, *shape, dtype=dtype),
            f"{name}_scale": abs(real()) / 100 + np.float32(0.01),
            f"{name}_zero_point": whole(low + 99, low + 150, dtype=dtype),
        }

    def all_coded(dtype):
        return {key: value for name in tables for key, value in coded(name, *tables[name].shape, dtype=dtype).items()}

    changes = {"segments": segments | coded("segment_embedding", 2, 8, suffix=""), "mask": mask}
    base = ids | all_coded(np.uint8) | {"outputs": ["mask_index_out"]}
    return cases + vary("QEmbedLayerNormalization", base, changes | {"signed": all_coded(np.int8)})


def split_gelu(X, bias):
    value, gate = np.split(X + bias, 2, -1)
    return [value * evaluate("Gelu", gate)[0]]


def activations():
    x = {"X": tokens(8)}
    return [
        *vary("Gelu", x),
        *vary("FastGelu", x, {"bias": {"bias": real(8)}}),
        *vary("QuickGelu", x, {"alpha": {"alpha": 1.0}}),
        *vary("BiasGelu", {"A": tokens(8), "B": real(8)}),
        *vary("BiasSplitGelu", x | {"bias": real(8), "expected": split_gelu}),
        *vary("BiasAdd", x | {"bias": real(8), "skip": tokens(8), "expected": lambda X, bias, skip: [X + bias + skip]}),
    ]


def kept():
    images = reals((2, 3, 6, 7), (1, 3, 8, 5))
    grid = {"X": images, "Grid": reals((2, 3, 4, 2), (1, 2, 2, 2))}
    bounds = {"data": images, "starts": Dynamic([0, 1], [0, -2]), "ends": np.int64([1, 99])}
    return [
        *vary("Affine", {"X": images}, {"both": {"alpha": 2.0, "beta": 0.5}}),
        *vary("Scale", {"input": images, "scale": 3.0}),
        *vary("ScaledTanh", {"input": images, "alpha": 2.0, "beta": 0.5}),
        *vary("ParametricSoftplus", {"X": images, "alpha": 2.0, "beta": 0.5}),
        *vary("ImageScaler", {"input": images, "scale": 0.5, "bias": [1.0, 2.0, 3.0]}),
        *vary("Crop", {"input": images, "border": [1, 2, 0, 1]}, {"sizes": {"scale": [3, 2]}}),
        *vary("DynamicSlice", bounds, {"axes": {"axes": np.int64([2, 3])}}),
        *vary("MemcpyFromHost", {"X": images}),
        *vary("MemcpyToHost", {"X": images}),
        *vary("GridSample", grid, {"others": {"mode": "bicubic", "padding_mode": "border", "align_corners": 1}}),
        *vary("Trilu", {"X": images}, {"lower": {"upper": 0, "k": Dynamic(1, -2)}}),
    ]


CASES = norms() + group_norms() + embeddings() + activations() + kept()
