"""Compares results with those of an independent implementation."""

import numpy as np


def oracle(model, inputs, using="onnxruntime"):
    """The model's outputs by name, from "onnxruntime" with its rewrites off, or from the evaluator in "onnx"."""
    if using == "onnx":
        from onnx.reference import ReferenceEvaluator

        results = ReferenceEvaluator(model).run(None, dict(inputs))
    else:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = 1
        options.log_severity_level = 3
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        results = session.run(None, dict(inputs))
    return {output.name: result for output, result in zip(model.graph.output, results, strict=True)}


def relative_error(actual, expected):
    """The L2 norm of the difference over that of `expected`."""
    actual, expected = (np.asarray(values).astype(np.float64) for values in (actual, expected))
    assert actual.shape == expected.shape
    return float(np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), np.finfo(np.float64).tiny))


def assert_close(actual, expected, rtol=1e-4, atol=1e-5, name="result"):
    """Compares arrays, sequences, None or dicts of them. Names, order, types, shapes and integers must be equal."""
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        for key in expected:
            assert_close(actual[key], expected[key], rtol, atol, key)
    elif isinstance(expected, list):
        assert isinstance(actual, list), f"{name}: not a sequence"
        assert len(actual) == len(expected), f"{name}: {len(actual)} tensors, not {len(expected)}"
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_close(*pair, rtol, atol, f"{name}[{index}]")
    elif expected is None:
        assert actual is None, f"{name}: not empty"
    else:
        expected = np.asarray(expected)
        if expected.dtype.kind == "U":
            expected = expected.astype(object)
        assert actual.dtype == expected.dtype, f"{name}: type {actual.dtype}, not {expected.dtype}"
        assert actual.shape == expected.shape, f"{name}: shape {actual.shape}, not {expected.shape}"
        if "float" in expected.dtype.name:
            np.testing.assert_allclose(actual.astype(np.float64), expected.astype(np.float64), rtol, atol, err_msg=name)
        else:
            np.testing.assert_array_equal(actual, expected, err_msg=name)


def check(model, inputs, device, expected=None, rtol=1e-4, atol=1e-5, **options):
    """Builds the model with `options`, compares a run with `expected` or else the oracle, and returns the engine."""
    import propfan

    engine = propfan.build(model, device=device, **options)
    assert_close(engine.run(inputs), oracle(model, inputs) if expected is None else expected, rtol, atol)
    return engine
