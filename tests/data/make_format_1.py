"""Made format_1.engine, which holds every stored operation but Custom, with inputs and ONNX Runtime's outputs.

The engine stands for the files that users have, so it is never made again. A new format gets a new file.
"""

import sys
from pathlib import Path

import numpy as np

import propfan

FOLDER = Path(__file__).parent
sys.path.insert(0, str(FOLDER.parent))
from support import oracle, parse_model  # noqa: E402

OPERATIONS = """Input Constant Dims Map Iota Random Reshape Transpose Broadcast Slice Pad Concat Gather Scatter Reduce
    ArgReduce PrefixScan Window MatMul Conv Sort Suppress Norm Softmax Attention ConvTranspose ReadDims If Loop Host
    Deferred"""

MODEL = """g (float[N, S, 8] x, float[N, 2, H, W] image, float[1, 6, 4] boxes, float[1, 1, 6] scores, int64[1] axis,
              int64 trips, bool choice)
    => (int64[3] shape, float[N, S, 8] random, float[N, S, 8] attended, float[N, S, 8] soft, float[N, ?, 8] moved,
        int64[N, S, 1] largest, float[N, S, 8] sums, float[N, S, 2] top, int64[N, S, 2] places, int64[3, ?] positive,
        float[N, 2, ?, ?] picture, int64[?, 3] kept, float[N, S, 8] chosen, float[N, S, 8] last, float[?] totals,
        float[N, S, 8] item, float[?, ?, ?] mean, float[N, S, 8] rounded) {
    shape = Shape(x)
    random = RandomUniformLike(x)
    normal = LayerNormalization(x, scale, bias)
    product = MatMul(normal, matrix)
    attended = Attention<q_num_heads = 2, kv_num_heads = 2, is_causal = 1>(product, x, normal)
    soft = Softmax<axis = 1>(x)
    padded = Pad(x, pads)
    sliced = Slice(x, one, many, one, two)
    moved = Concat<axis = 1>(padded, sliced)
    largest = ArgMax<axis = 2>(x)
    sums = CumSum(x, axis_2)
    top, places = TopK(x, two)
    above = Greater(x, zero)
    positive = NonZero(above)
    features = Conv<pads = [1, 1, 1, 1]>(image, filters)
    pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(features)
    picture = ConvTranspose<strides = [2, 2]>(pooled, filters)
    kept = NonMaxSuppression(boxes, scores, many, overlap)
    chosen = If(choice) <then_branch = a () => (float[N, S, 8] a) { a = Erf(x) },
                         else_branch = b () => (float[N, S, 8] b) { b = Neg(x) }>
    last, totals = Loop(trips, , x) <body = step (int64 i, bool c, float[N, S, 8] v)
            => (bool d, float[N, S, 8] w, float t) {
        d = Identity(c)
        w = Tanh(v)
        t = ReduceMax<keepdims = 0>(w)
    }>
    sequence = SequenceConstruct(x, soft, sums, normal)
    item = SequenceAt(sequence, trips)
    mean = ReduceMean<keepdims = 0>(image, axis)
    half = Cast<to = 10>(x)
    rows = Gather<axis = 2>(half, order)
    rounded = Cast<to = 1>(rows)
}"""


def main():
    generator = np.random.default_rng(1)

    def floats(*shape):
        return generator.normal(size=shape).astype(np.float32)

    constants = {"scale": floats(8), "bias": floats(8), "matrix": floats(8, 8), "filters": floats(2, 2, 3, 3)}
    constants |= {"pads": [0, 1, 0, 0, 2, 0], "one": [1], "two": [2], "many": [100], "axis_2": 2}
    constants |= {"zero": np.float32(0), "overlap": np.float32([0.1]), "order": generator.permutation(8)}
    model = parse_model(MODEL, constants, opset=23)
    inputs = {"x": floats(2, 3, 8), "image": floats(2, 2, 6, 4), "boxes": floats(1, 6, 4), "scores": floats(1, 1, 6)}
    inputs |= {"axis": np.array([1]), "trips": np.array(3), "choice": np.array(True)}
    outputs = oracle(parse_model(MODEL.replace("RandomUniformLike", "Identity"), constants, opset=23), inputs)
    del outputs["random"]

    content = propfan.build(model, device="none", dims={"N": (1, 2, 4), "S": 3, "H": 6, "W": 4}).to_bytes()
    # In CBOR, a short text is 0x60 plus its length, then its bytes.
    missing = [op for op in OPERATIONS.split() if b"\x62op" + bytes([0x60 + len(op)]) + op.encode() not in content]
    assert not missing, missing
    with open(FOLDER / "format_1.engine", "xb") as file:
        file.write(content)
    np.savez_compressed(FOLDER / "format_1.inputs.npz", **inputs)
    np.savez_compressed(FOLDER / "format_1.outputs.npz", **outputs)


if __name__ == "__main__":
    main()
