"""What is measured for each network, and the goals."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple

import numpy as np

from bench.accuracy.subject import Results, Subject
from bench.inputs import relative_error
from bench.yolo import LEAST_SCORE

# ONNX Runtime is slow on Q/DQ nodes that it does not fuse.
EXPORT_RUNS = 50


class Row(NamedTuple):
    precision: str
    measure: str
    value: str
    goal: str = ""
    is_met: bool = True


def _at_most(precision: str, measure: str, value: float, limit: float) -> Row:
    return Row(precision, measure, f"{value:.1e}", f"at most {limit:.1e}", value <= limit)


def _at_least(precision: str, measure: str, value: float, limit: float, pattern: str = ".1%") -> Row:
    return Row(precision, measure, format(value, pattern), f"at least {limit:{pattern}}", value >= limit)


def _joined(results: Results) -> np.ndarray:
    return np.concatenate([outputs[0] for outputs in results])


def _error(actual: Results, expected: Results) -> float:
    return relative_error(_joined(actual), _joined(expected[: len(actual)]))


def half(subject: Subject) -> Iterator[Row]:
    bound = 1e-2
    yield _at_most("fp16", "error, no samples", _error(subject.run("fp16", calibrated=False), subject.expected), bound)
    results = subject.run("fp16")
    yield _at_most("fp16", "error, with samples", _error(results, subject.expected), bound)
    exported = subject.in_onnx_runtime(subject.export("fp16"), subject.judged)
    yield _at_most("fp16", "export against the engine", _error(exported, results), bound)


def _export(subject: Subject, precision: str, runs: int = EXPORT_RUNS) -> Generator[Row, None, Results]:
    path = subject.export(precision)
    yield _at_least(precision, "multiply-adds in 8 bits", subject.share_in_8_bits(path), 0.9)
    return subject.in_onnx_runtime(path, subject.judged[:runs])


def _quantised(subject: Subject, precision: str) -> Generator[Row, None, Results]:
    """One value that rounds the other way upsets many later ones, so an export is held to the engine's own error."""
    results = subject.run(precision)
    exported = yield from _export(subject, precision)
    own = _error(results[:EXPORT_RUNS], subject.expected)
    yield Row(precision, "error", f"{_error(results, subject.expected):.1e}")
    yield Row(precision, "error of the export", f"{_error(exported, subject.expected):.1e}")
    yield _at_most(precision, "export against the engine", _error(exported, results), own)
    return results


def classifier(subject: Subject) -> Iterator[Row]:
    def agreement(results: Results) -> float:
        return float(np.mean(_joined(results).argmax(-1) == _joined(subject.expected).argmax(-1)))

    results = yield from _quantised(subject, "int8")
    peer = agreement(subject.by_onnx_runtimes_quantiser())
    yield Row("int8", "same top-1, ONNX Runtime's quantiser", f"{peer:.1%}")
    yield _at_least("int8", f"same top-1 of {len(results)} crops", agreement(results), peer - 0.01)


def embedder(subject: Subject) -> Iterator[Row]:
    for precision in ("int8", "fp8"):
        results = yield from _quantised(subject, precision)
        cosines = (_joined(results) * _joined(subject.expected)).sum(1)
        yield _at_least(precision, f"mean cosine of {len(cosines)} sentences", cosines.mean(), 0.99, ".4f")


def _overlaps(box: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    common = (np.minimum(box[2:], boxes[:, 2:]) - np.maximum(box[:2], boxes[:, :2])).clip(0).prod(1)
    return np.asarray(common / ((box[2:] - box[:2]).prod() + (boxes[:, 2:] - boxes[:, :2]).prod(1) - common))


def _score_changes(results: Results, others: Results) -> np.ndarray:
    """For each detection: how far the score of the same one among the others is, or NaN where they lack it."""
    changes = []
    for found, (boxes, scores, classes) in zip(results, others, strict=True):
        for box, score, kind in zip(*found, strict=True):
            same = (classes == kind) & (_overlaps(box, boxes) > 0.7)
            changes.append(np.abs(scores[same] - score).min() if same.any() else np.nan)
    return np.array(changes)


def detector(subject: Subject) -> Iterator[Row]:
    def kept(results: Results, others: Results) -> float:
        return float(np.isfinite(_score_changes(results, others)).mean())

    results, expected = subject.run("int8"), subject.expected
    exported = yield from _export(subject, "int8", len(results))
    changes = _score_changes(expected, results)
    yield _at_least(
        "int8", f"kept of FP32's {len(changes)} detections over {LEAST_SCORE}", kept(expected, results), 0.97
    )
    yield _at_least("int8", "own detections that FP32 has", kept(results, expected), 0.97)
    yield _at_most("int8", "mean change of their scores", np.nanmean(changes), 1e-2)
    yield Row("int8", "largest change of a score", f"{np.nanmax(changes):.1e}")
    yield _at_least("int8", "own detections that the export has", kept(results, exported), 0.97)


MEASURES: dict[str, Callable[[Subject], Iterator[Row]]] = {
    **dict.fromkeys(("bert", "vit", "gpt2", "whisper", "t5"), half),
    "resnet50": classifier,
    "minilm": embedder,
    "yolo": detector,
}
