"""A small text embedding model that needs no download or training, with the inputs and output of MiniLM.

Each run of three letters gets a fixed random vector, so sentences that share spellings end up close together.
"""

import re
import zlib

import numpy as np
import onnx

VOCABULARY = 4096
WIDTH = 384
MAX_TOKENS = 256

GRAPH = f"""
<ir_version: 9, opset_import: ["": 17]>
spelling (int64[batch, length] input_ids, int64[batch, length] attention_mask, int64[batch, length] token_type_ids)
    => (float[batch, length, {WIDTH}] last_hidden_state) {{
  vectors = Gather(table, input_ids)
  last_hidden_state = LayerNormalization(vectors, scale)
}}
"""


def make() -> bytes:
    """The model as an ONNX file's content."""
    model = onnx.parser.parse_model(GRAPH)
    table = np.random.default_rng(0).standard_normal((VOCABULARY, WIDTH), np.float32)
    for name, array in (("table", table), ("scale", np.ones(WIDTH, np.float32))):
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return bytes(model.SerializeToString())


def tokenize(texts: list[str]) -> list[list[int]]:
    def tokens(text: str) -> list[int]:
        words = [f" {word} " for word in re.findall(r"\w+", text.lower())]
        runs = [word[start : start + 3] for word in words for start in range(len(word) - 2)]
        return [zlib.crc32(run.encode()) % VOCABULARY for run in runs[:MAX_TOKENS]] or [0]

    return list(map(tokens, texts))
