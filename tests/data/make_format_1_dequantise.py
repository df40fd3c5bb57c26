"""Made format_1_dequantise.engine, which holds each layout of quantised rows, with inputs and ONNX Runtime's outputs.

The engine stands for the files that users have, so it is never made again.
"""

import sys
from pathlib import Path

import numpy as np

import propfan

FOLDER = Path(__file__).parent
sys.path.insert(0, str(FOLDER.parent))
from support import make_model, node, oracle, random_array  # noqa: E402
from support.quantised import MICROSOFT, OPSETS, n_bits, packed  # noqa: E402

PRODUCTS = {
    "two": {"bits": 2, "block": 16},
    "four": {"zero_points": "real"},
    "eight": {"bits": 8, "zero_points": "packed"},
    "rounded": {"level": 4},
    "half": {"dtype": np.float16, "zero_points": "packed"},
}


def main():
    nodes = [node("GatherBlockQuantized", "table i steps", "rows", block_size=16, **MICROSOFT)]
    constants = {"table": packed(9, 20), "steps": random_array(9, 3)}
    outputs = {"rows": (np.float32, [4, 40])}
    for name, options in PRODUCTS.items():
        product, own = n_bits("h" if name == "half" else "x", name, 40, 6, **options)
        nodes, constants = [*nodes, product], constants | own
        outputs[name] = (options.get("dtype", np.float32), [3, 6])
    inputs = {"x": random_array(3, 40), "h": random_array(3, 40, dtype=np.float16), "i": np.array([8, 0, -2, 3])}
    model = make_model(nodes, inputs, outputs, constants, OPSETS)
    with open(FOLDER / "format_1_dequantise.engine", "xb") as file:
        file.write(propfan.build(model, device="none").to_bytes())
    np.savez_compressed(FOLDER / "format_1_dequantise.inputs.npz", **inputs)
    np.savez_compressed(FOLDER / "format_1_dequantise.outputs.npz", **oracle(model, inputs))


if __name__ == "__main__":
    main()
