"""Made format_1_functions.engine, with inputs and the outputs of ONNX Runtime and NumPy.

It holds what format_1.engine does not: every scalar operation, host function and element type, a Custom node, several
profiles, a range of values and a format. The engine stands for the files that users have, so it is never made again.
"""

import re
import sys
from pathlib import Path

import numpy as np
import onnx

import propfan

FOLDER = Path(__file__).parent
sys.path.insert(0, str(FOLDER.parent))
from support import ROOT, make_model, node, oracle  # noqa: E402

UNARY = """Neg Abs Sign Relu Floor Ceil Round Exp Elu Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Atanh Erf Sigmoid
    Softplus Gelu HardSwish IsNaN"""
GRAMS = {"mode": "TF", "min_gram_length": 1, "max_gram_length": 2, "max_skip_count": 1, "ngram_counts": [0, 2]}
# Each result is named after its operator. Those in lower case are not outputs.
STEPS = [
    *((op, op, "x") for op in UNARY.split()),
    ("Add", "Add", "x six"),
    *((op, op, "Add") for op in ("Sqrt", "Log", "Acosh")),
    *((op, op, "Add x") for op in ("Sub", "Div", "Pow", "Min", "Max", "Mul")),
    *((op, op, "x Sin") for op in ("Less", "LessOrEqual")),
    ("Reciprocal", "Reciprocal", "Sqrt"),
    ("Clip", "Clip", "Div zero six"),
    ("GeluTanh", "Gelu", "x", {"approximate": "tanh"}),
    ("gate", "Sigmoid", "Tan"),
    ("Silu", "Mul", "Tan gate"),
    ("Fmod", "Mod", "Add six", {"fmod": 1}),
    ("Not", "Not", "IsNaN"),
    ("Where", "Where", "Less x Add"),
    ("BitwiseNot", "BitwiseNot", "i"),
    *((op, op, "i three") for op in ("Mod", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Equal")),
    ("Cast", "Cast", "i", {"to": onnx.TensorProto.UINT64}),
    *((way, "BitShift", "Cast one", {"direction": way}) for way in ("LEFT", "RIGHT")),
    ("GatherElements", "GatherElements", "x i", {"axis": 1}),
    ("Det", "Det", "square"),
    ("Unique", "Unique", "i"),
    ("Reshape", "Reshape", "x sizes"),
    ("rows", "SplitToSequence", "x"),
    ("pair", "SequenceConstruct", "x Add"),
    ("inserted", "SequenceInsert", "rows Sin place"),
    ("erased", "SequenceErase", "inserted"),
    ("SequenceAt", "SequenceAt", "pair place"),
    ("SequenceLength", "SequenceLength", "erased"),
    ("ConcatFromSequence", "ConcatFromSequence", "erased", {"axis": 0}),
    ("maybe", "Optional", "x"),
    ("OptionalHasElement", "OptionalHasElement", "maybe"),
    ("OptionalGetElement", "OptionalGetElement", "maybe"),
    ("StringConcat", "StringConcat", "words words"),
    ("StringSplit Counts", "StringSplit", "words"),
    ("RegexFullMatch", "RegexFullMatch", "words", {"pattern": "a.*"}),
    ("Upper", "StringNormalizer", "words", {"case_change_action": "UPPER", "stopwords": ["c"], "locale": "C"}),
    ("TfIdf", "TfIdfVectorizer", "i", GRAMS | {"ngram_indexes": [0, 1, 2], "pool_int64s": [1, 2, 3, 1]}),
]
TYPES = [number for number in range(1, 27) if number not in (8, 14, 15)]


def stored_names():
    """Those of scalar operations and of host functions."""
    scalars = re.findall(r"X\((\w+), \d", (ROOT / "src/ir/scalar_math.h").read_text())
    functions = re.findall(r"Results (\w+)\(", (ROOT / "src/eval/host/functions.h").read_text())
    return [*scalars, "select", "cast", "bitcast", "check_index", *functions]


def main():
    generator = np.random.default_rng(1)
    inputs = {"x": generator.uniform(-1, 1, (3, 4)).astype(np.float32), "i": generator.integers(0, 4, (3, 4))}
    inputs |= {"square": np.float32([[1, 2], [3, 5]]), "sizes": np.array([6, 2]), "place": np.array(1)}
    inputs |= {"words": np.array(["a b", "c", "d"], object), "pixels": np.uint8([0, 51, 255])}
    inputs |= {"two_by_two": np.array([2, 2])}
    ports = inputs | {"x": (np.float32, ["N", 4]), "i": (np.int64, ["N", 4]), "pixels": (np.float32, [3])}
    constants = {"six": np.float32(6), "zero": np.float32(0), "three": 3, "one": np.uint64(1)}
    nodes = [node(op, operands, results, **dict(*given)) for results, op, operands, *given in STEPS]
    names = [name for each in nodes for name in each.output if not name.islower()]
    model = make_model(nodes, ports, names, constants, opset=21)
    outputs = oracle(model, inputs | {"pixels": np.zeros(3, np.float32)})

    for number in TYPES:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(number)
        table = np.float32([-2, 1, 0.5, 4] if "float" in dtype.name else [-2, 1, 0, -1])
        table = np.abs(table) if dtype.name.startswith(("uint", "float8_e8m0")) else table
        constants[f"table_{number}"] = table = table.astype(dtype)
        # A shape from the run keeps the table from being folded into float32.
        nodes += [node("Reshape", f"table_{number} two_by_two", f"t{number}")]
        nodes += [node("Cast", f"t{number}", dtype.name, to=1)]
        outputs[dtype.name] = table.reshape(2, 2).astype(np.float32)
    nodes += [node("BitCast", "x", "BitCast", to=onnx.TensorProto.INT32)]
    nodes += [node("Scale", "pixels", "Custom", domain="stored", by=[1.0, 2.0, 3.0], plus=4)]
    outputs |= {"BitCast": inputs["x"].view(np.int32), "Custom": np.float32([4, 4.4, 7])}
    propfan.register_operator("stored", "Scale", shapes=lambda types, _: types, cpu=lambda arrays, _: arrays)
    model = make_model(nodes, ports, {k: (v.dtype, None) for k, v in outputs.items()}, constants, {"": 26, "stored": 1})

    content = propfan.build(
        model,
        device="none",
        profiles=[{"dims": {"N": 1}}, {"dims": {"N": (2, 3, 8)}}],
        values={"sizes": [(1, 1), (6, 2), (8, 4)]},
        io={"pixels": "uint8,scale:1/255"},
    ).to_bytes()
    # In CBOR, a short text is 0x60 plus its length, then its bytes.
    missing = [
        name for name in stored_names() if b"\x64text" + bytes([0x60 + len(name)]) + name.encode() not in content
    ]
    assert not missing, missing
    with open(FOLDER / "format_1_functions.engine", "xb") as file:
        file.write(content)
    for side, arrays in {"inputs": inputs, "outputs": outputs}.items():
        plain = {name: array.astype(str) if array.dtype == object else array for name, array in arrays.items()}
        np.savez_compressed(FOLDER / f"format_1_functions.{side}.npz", **plain)


if __name__ == "__main__":
    main()
