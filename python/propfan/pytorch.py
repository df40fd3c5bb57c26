"""PyTorch modules as engines, through PyTorch's own ONNX exporter.

`torch.compile(model, backend="propfan")` finds `backend` by itself. `build` makes an engine that can be saved.
"""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

try:
    import torch
except ImportError as error:
    raise ImportError(f"propfan.pytorch needs PyTorch ({error}): pip install 'propfan[torch]'") from error

from propfan import _arguments, _build
from propfan._engine import Engine
from propfan._error import Error
from propfan._torch_graph import CannotCompile, export, fix_floats, split
from propfan._torch_runner import Runner, notice

__all__ = ["backend", "build"]

# The others name inputs or dimensions, and those of a traced graph have no names that a caller could know.
_OPTIONS = ("precision", "workspace_bytes", "threads", "cache", "cache_dir", "tuning", "frozen_weights")


def build(
    module: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    **options: Any,
) -> Engine:
    """Makes an engine of a `torch.nn.Module` with its present weights, tuned for the examples' shapes.

    Args:
        args: with `kwargs`, the example arguments of the module. If they are on a GPU, so is the engine.
        dynamic_shapes: with the names, as for `torch.onnx.export`. Without it, all shapes are fixed.
        options: those of `propfan.build`.
    """
    if not isinstance(module, torch.nn.Module):
        raise _arguments.refuse("module", "a torch.nn.Module", module)
    if not isinstance(args, tuple | list):
        raise _arguments.refuse("args", "a tuple of example arguments", args)
    names = {"input_names": input_names, "output_names": output_names}
    try:
        program = export(module, tuple(args), kwargs=dict(kwargs or {}), dynamic_shapes=dynamic_shapes, **names)
    except CannotCompile as error:
        raise Error("unsupported", str(error)) from error.__cause__
    examples = [value for value in torch.utils._pytree.tree_leaves((args, kwargs)) if isinstance(value, torch.Tensor)]
    inputs = [value.name for value in program.model.graph.inputs]
    implied: dict[str, Any] = {"device": next((str(value.device) for value in examples if value.is_cuda), None)}
    if len(examples) == len(inputs):  # else a number is an input too
        implied["samples"] = [{name: value.detach() for name, value in zip(inputs, examples, strict=True)}]
    if "samples" not in options and "calibration" not in options and options.get("precision") == "fp16":
        implied["calibration"] = {}  # examples are often random, and say nothing about the ranges of real data
    if options.get("precision") in ("int8", "fp8") and not {"samples", "calibration"} & set(options):
        raise Error("invalid_argument", f"precision {options['precision']} needs `samples` or `calibration`")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        program.save(path, external_data=True)
        return _build.build(path.read_bytes(), external_data_dir=folder, **(implied | options))


def backend(
    graph: Any, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """The back end of `torch.compile`. A graph that cannot become an engine runs in PyTorch, with one warning.

    Args:
        options: "precision", "workspace_bytes", "threads", "cache", "cache_dir" and "tuning", as for `propfan.build`.
            "frozen_weights" promises that no weight changes after the first call, and saves each call their checksums.
        mode: has no effect, since every engine is tuned and uses CUDA graphs.
    """
    options = dict(options or {})
    for name in options:
        if name not in _OPTIONS:
            raise _arguments.refuse("options", f"some of {_OPTIONS}", name)
    if options.get("precision") in ("int8", "fp8"):
        raise Error("invalid_argument", "8-bit precision needs samples; use propfan.pytorch.build")
    fix_floats(graph)
    try:
        parts = split(graph, example_inputs)
    except CannotCompile as error:
        notice(str(error))
        parts = None
    result: Callable[..., Any] = Runner(graph, parts, options) if parts else graph.forward
    return result
