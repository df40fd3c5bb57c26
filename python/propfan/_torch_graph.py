"""Prepares a graph from `torch.compile` for the ONNX exporter.

An engine takes tensors and gives new, dense ones. A traced graph also takes sizes, and its results may be numbers, have
other strides, or be views of each other or of an input. So it is split into a core for the engine, and a tail that
makes the graph's results from the core's in PyTorch, which copies nothing.
"""

import operator
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.symbolic_convert import TensorifyState
from torch.fx import Graph, GraphModule, Node

_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv)
_LARGE_TABLE_BYTES = 4 << 20


class CannotCompile(Exception):
    """Says why a graph stays in PyTorch."""


@dataclass(frozen=True)
class Parts:
    core: Any
    """A module that takes the graph's arguments at `places`."""
    places: list[int]
    dynamic_shapes: list[Any]
    weights: list[int]
    """Which of the core's inputs are parameters or buffers to build into the engine."""
    dtypes: list[Any]
    """Of the core's results, which are all on `device`."""
    device: Any
    tail: Callable[..., Any]
    """Takes the list of the core's results, and the sequence of the graph's arguments."""


def export(module: Any, args: tuple[Any, ...], **options: Any) -> Any:
    """Returns a `torch.onnx.ONNXProgram`. The engine does its own optimising."""
    try:
        return torch.onnx.export(module, args, dynamo=True, optimize=False, verbose=False, **options)
    except torch.onnx.OnnxExporterError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        reason = str(cause).strip().partition("\n")[0]
        raise CannotCompile(f"PyTorch cannot export it: {reason}") from error


def fix_floats(traced: Any) -> None:
    """Has the function traced again, with constants for the floats that are more than operands of arithmetic.

    With dynamic shapes the tracer makes an input of every float, even of an epsilon, which ONNX has as an attribute.
    """
    names = {
        str(_value(node).node._expr)
        for node in traced.graph.find_nodes(op="call_method", target="item")
        if isinstance(_value(node), torch.SymFloat)
        and node.args[0].op == "placeholder"
        and _value(node).node.hint is not None
        and not all(user.target in _ARITHMETIC and _is_tensor(user) for user in node.users)
    }
    if names := {name for name in names if not TensorifyState.should_specialize(name)}:
        for name in names:
            TensorifyState.specialize(name)
        raise TensorifyScalarRestartAnalysis


def split(traced: Any, arguments: Sequence[Any]) -> Parts | None:
    """None if there is nothing to compute."""
    inputs = traced.graph.find_nodes(op="placeholder")
    results = traced.graph.output_node().all_input_nodes
    if any(_is_tensor(node) and _value(node).requires_grad for node in results if node.op != "placeholder"):
        raise CannotCompile("its results need gradients; for inference, call it under torch.no_grad()")
    switches = traced.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    if switches and switches[-1].args[0] != torch.is_grad_enabled():
        raise CannotCompile("it turns gradients on or off for its caller")
    for node in filter(_is_tensor, inputs):
        if type(_value(node)).__name__ != "FakeTensor" or _value(node).layout != torch.strided:
            raise CannotCompile(f"'{node.name}' is no plain tensor")
    tail, roots = _make_tail(traced, inputs, results)
    if not roots:
        return None
    devices = {_value(node).device for node in roots}
    if len(devices) > 1 or next(iter(devices)).type not in ("cpu", "cuda"):
        raise CannotCompile(f"its results are on {', '.join(sorted(map(str, devices)))}")
    if any(_value(node).is_complex() for node in filter(_is_tensor, [*inputs, *roots])):
        raise CannotCompile("it takes or gives complex numbers")
    core, places = _make_core(traced, inputs, roots)
    return Parts(
        core=core,
        places=places,
        dynamic_shapes=[_dynamic_shape(_value(inputs[place])) for place in places],
        weights=[index for index, place in enumerate(places) if _is_weight(inputs[place], arguments[place])],
        dtypes=[_value(node).dtype for node in roots],
        device=devices.pop(),
        tail=tail,
    )


def _value(node: Any) -> Any:
    """The tracer's stand-in for what a node gives."""
    return node.meta.get("example_value") if isinstance(node, Node) else None


def _is_tensor(node: Any) -> bool:
    return isinstance(_value(node), torch.Tensor)


def _storage(node: Node) -> int:
    return int(_value(node).untyped_storage()._cdata)


def _is_symbolic(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number


def _dynamic_shape(value: Any) -> Any:
    dynamic = torch.export.Dim.DYNAMIC
    if isinstance(value, torch.Tensor):
        return {axis: dynamic for axis, size in enumerate(value.shape) if _is_symbolic(size)}
    return dynamic if _is_symbolic(value) else None


def _is_weight(node: Node, argument: Any) -> bool:
    # The tracer marks the buffers of modules.
    is_modules = isinstance(argument, torch.nn.Parameter) or hasattr(argument, "_dynamo_static_input_type")
    return is_modules and not _dynamic_shape(_value(node)) and not _is_large_table(node, argument)


def _is_large_table(node: Node, argument: Any) -> bool:
    """An engine reads its few rows in place as fast as from a copy, and then it need not be watched."""
    is_looked_up = all(user.target is torch.nn.functional.embedding for user in node.users)
    return is_looked_up and argument.nbytes >= _LARGE_TABLE_BYTES


def _axes_in_memory(node: Node) -> list[int]:
    """The outermost first. It reads the example's strides, since comparing symbolic ones would add guards."""
    strides = [stride.node.hint if isinstance(stride, torch.SymInt) else stride for stride in _value(node).stride()]
    axes = list(range(len(strides)))
    return sorted(axes, key=lambda axis: -strides[axis]) if all(strides) else axes


def _make_tail(traced: Any, inputs: Sequence[Node], results: Sequence[Node]) -> tuple[Any, list[Node]]:
    """Also returns the nodes that the core must give it."""
    graph = Graph()
    computed, arguments = graph.placeholder("computed"), graph.placeholder("arguments")
    owners = Counter(_storage(node) for node in {*inputs, *results} if _is_tensor(node))
    places = {node: place for place, node in enumerate(inputs)}
    roots: list[Node] = []
    copies: dict[Node, Node] = {}

    def is_shared_view(node: Node) -> bool:
        base = node.args[0] if node.args else None
        if base is None or not isinstance(base, Node) or owners[_storage(node)] < 2:
            return False
        if not _is_tensor(base):  # one of several, as from `split`
            base = base.args[0] if node.target is operator.getitem and base.args else None
        # What works in place gives its very operand.
        return _is_tensor(base) and _storage(base) == _storage(node) and _value(base) is not _value(node)

    def copy(node: Node) -> Node:
        if node in copies:
            return copies[node]
        if node in places:
            copies[node] = graph.call_function(operator.getitem, (arguments, places[node]))
        elif not _is_tensor(node) or is_shared_view(node):
            copies[node] = graph.node_copy(node, copy)
        else:
            copies[node] = graph.call_function(operator.getitem, (computed, len(roots)))
            roots.append(node)
            if (axes := _axes_in_memory(node)) != sorted(axes):
                copies[node] = graph.call_method("permute", (copies[node], [*map(axes.index, sorted(axes))]))
        return copies[node]

    graph.output(torch.fx.map_arg(traced.graph.output_node().args[0], copy))
    shared = Counter(_storage(node) for node in [*filter(_is_tensor, inputs), *roots])
    if any(shared[_storage(node)] > 1 for node in roots):
        raise CannotCompile("it gives the same memory twice")
    return GraphModule(traced, graph).forward, roots


def _make_core(traced: Any, inputs: Sequence[Node], roots: Sequence[Node]) -> tuple[Any, list[int]]:
    """A size that is an argument is read from a tensor that has it, so that the engine knows them to be equal."""
    graph = Graph()
    axes = {
        size.node.expr: (node, axis)
        for node in filter(_is_tensor, inputs)
        for axis, size in enumerate(_value(node).shape)
        if _is_symbolic(size)
    }
    sizes = {node: axes.get(_value(node).node.expr) for node in inputs if _is_symbolic(_value(node))}
    places = [place for place, node in enumerate(inputs) if _is_tensor(node) or (node.users and not sizes.get(node))]
    copies = {inputs[place]: graph.placeholder(f"input_{place}") for place in places}
    for node in inputs:
        if node not in copies and (source := sizes.get(node)):
            copies[node] = graph.call_method("size", (copies[source[0]], source[1]))
    for node in traced.graph.nodes:
        if node.op not in ("placeholder", "output"):
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].meta = {}
    graph.output([graph.call_method("permute", (copies[node], _axes_in_memory(node))) for node in roots])
    return GraphModule(traced, graph).eval(), places
