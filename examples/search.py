"""Ranks sentences against a question with the pretrained MiniLM embedding model. ./dev demo runs this."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import httpx2
import huggingface_hub
import numpy as np
import spelling_model
import tokenizers

import propfan

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MAX_TOKENS = 256

QUESTION = "How do I make my neural network run faster?"
SENTENCES = [
    "The bakery on the corner sells out of bread by nine.",
    "Half precision can double the speed of a deep learning model.",
    "She trained all winter to run a faster marathon.",
    "An inference engine fuses a network's layers to cut latency.",
    "Heavy rain is expected along the coast tomorrow.",
    "The cat slept on the warm laptop all afternoon.",
]

Tokenize = Callable[[list[str]], list[list[int]]]


def download_model() -> tuple[Path, Tokenize]:
    model = huggingface_hub.hf_hub_download(REPOSITORY, "onnx/model.onnx")
    tokenizer = tokenizers.Tokenizer.from_file(huggingface_hub.hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.padding = None
    tokenizer.truncation = tokenizers.Truncation(max_length=MAX_TOKENS)
    compiled = tokenizer.compile()
    return Path(model), lambda texts: [list(compiled.encode(text).ids) for text in texts]


def to_inputs(sentences: list[list[int]]) -> dict[str, np.ndarray]:
    """One batch, padded to its longest sentence."""
    ids = np.zeros((len(sentences), max(map(len, sentences))), np.int64)
    mask = np.zeros_like(ids)
    for row, tokens in enumerate(sentences):
        ids[row, : len(tokens)] = tokens
        mask[row, : len(tokens)] = 1
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def embed(engine: propfan.Engine, inputs: dict[str, np.ndarray]) -> np.ndarray:
    """A unit vector for each sentence: the direction of the mean of its tokens' vectors."""
    tokens = engine.run(inputs)["last_hidden_state"]
    sums = (tokens * inputs["attention_mask"][:, :, None]).sum(axis=1)
    unit: np.ndarray = sums / np.linalg.norm(sums, axis=1, keepdims=True)
    return unit


def median_milliseconds(engine: propfan.Engine, inputs: dict[str, np.ndarray]) -> float:
    times = []
    for _ in range(50):
        start = time.perf_counter()
        engine.run(inputs)
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev demo", description=__doc__)
    parser.add_argument("question", nargs="?", default=QUESTION)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--device", help="auto, cpu or cuda[:N]")
    parser.add_argument("--precision", default="model", help="model, fp32, tf32, fp16 or bf16")
    parser.add_argument("--engine", type=Path, default=Path("build/demo.engine"), help="where to save the engine")
    arguments = parser.parse_args()

    model: Path | bytes
    try:
        model, tokenize = download_model()
        print(f"Model:    {REPOSITORY}")
    except (OSError, httpx2.HTTPError) as error:
        print(f"The Hugging Face hub is out of reach ({type(error).__name__}), so a small model stands in.")
        print("Model:    examples/spelling_model.py, which compares spelling, not meaning")
        model, tokenize = spelling_model.make(), spelling_model.tokenize

    question, sentences = to_inputs(tokenize([arguments.question])), to_inputs(tokenize(arguments.sentences))

    start = time.perf_counter()
    shapes = {name: ((1, 1), ids.shape, (64, MAX_TOKENS)) for name, ids in question.items()}
    engine = propfan.build(model, device=arguments.device, precision=arguments.precision, shapes=shapes)
    built = time.perf_counter()
    arguments.engine.parent.mkdir(parents=True, exist_ok=True)
    engine.save(arguments.engine)
    saved = time.perf_counter()
    engine = propfan.load(arguments.engine, device=arguments.device)
    loaded = time.perf_counter()

    name = next((info.name for info in propfan.devices() if info.device == engine.device), "the host")
    print(f"Device:   {engine.device} ({name})")
    print(f"Build:    {built - start:.2f} s")
    print(
        f"Engine:   {arguments.engine}, {arguments.engine.stat().st_size / 1e6:.1f} MB, loads in {loaded - saved:.2f} s"
    )

    scores = embed(engine, sentences) @ embed(engine, question)[0]
    print(f"\nQuestion: {arguments.question}")
    for index in np.argsort(-scores):
        print(f"  {scores[index]:6.3f}  {arguments.sentences[index]}")
    print()
    for label, inputs in (("the question", question), ("the sentences", sentences)):
        batch, length = inputs["input_ids"].shape
        print(f"Latency:  {median_milliseconds(engine, inputs):.2f} ms for {label} ({batch} x {length} tokens)")


if __name__ == "__main__":
    try:
        main()
    except propfan.Error as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
