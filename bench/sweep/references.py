"""What a model should give at its two shapes, by PyTorch and by ONNX Runtime."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnxruntime
import torch

from bench.inputs import Arrays
from bench.sweep.entries import Cost, Entry, Sizes, label
from bench.sweep.networks import Network
from bench.sweep.verdicts import LEAST_SENSITIVITY, sensitivity
from bench.workers import describe

# It is asked about few models, and a heavy one would keep its worker for minutes.
ONNX_RUNTIME_THREADS = 4


def converted(network: Network, device: str, dtype: torch.dtype) -> Network:
    result: Network = copy.deepcopy(network).train().eval()  # a change of mode empties the models' caches
    result.to(device, dtype)
    # Rotary rates stay in FP32, as they do in a checkpoint that is loaded in FP16.
    for name, rates in network.named_buffers():
        if "inv_freq" in name:
            result.get_buffer(name).data = rates.to(device)
    return result


def _rounding_to_half(network: Network) -> Network:
    """Computes in FP32, with the weights and each layer's result rounded to FP16."""

    def rounded(layer: torch.nn.Module, arguments: object, output: object) -> object:
        return output.half().float() if isinstance(output, torch.Tensor) and output.dtype == torch.float32 else output

    result = converted(network, "cpu", torch.float32)
    for parameter in result.parameters():
        parameter.copy_(parameter.half())
    for layer in result.modules():
        if not any(layer.children()):
            layer.register_forward_hook(rounded)
    return result


class References:
    """Its outputs are those of both shapes in one dict, with names such as "logits at 2x128"."""

    def __init__(self, network: Network, entry: Entry, device: str, path: Path, shapes: Sequence[Sizes] = ()) -> None:
        """`shapes` replaces the entry's two."""
        self._network, self._path = network, path
        self._device = device if device.startswith("cuda") else "cpu"
        self.entry = entry
        self.inputs = {label(sizes): entry.make_inputs(sizes) for sizes in shapes or entry.shapes()}
        self.output_names: list[str] = []
        torch.backends.cudnn.allow_tf32 = False
        torch.backends.cuda.matmul.allow_tf32 = False
        # For all but the heaviest models, starting PyTorch's GPU libraries takes longer than one core does.
        on_gpu = self._attempt(torch.float32) if entry.cost == Cost.HEAVY and self._device != "cpu" else None
        self.expected = on_gpu or self._pytorch(network, "cpu", torch.float32)

    def collect(self, run: Callable[[Arrays], Arrays]) -> Arrays:
        """Calls `run` at each shape."""
        outputs = {}
        for shape, inputs in self.inputs.items():
            for port, values in run(inputs).items():
                name = port.removeprefix("out.")
                outputs[f"{name} at {shape}"] = np.sort(values, axis=1) if name in self.entry.ranked else values
        return outputs

    def expected_in(self, precision: str) -> Arrays:
        skipped = self.entry.ranked if precision == "fp16" else ()
        return {name: values for name, values in self.expected.items() if name.partition(" at ")[0] not in skipped}

    def check_meaning(self) -> None:
        """Raises if agreement with these outputs would prove nothing."""
        for name, values in self.expected.items():
            if not np.isfinite(values).all() or (values.size > 1 and values.min() == values.max()):
                raise ValueError(f"{name} is constant or not finite")
        sizes = max(self.entry.shapes(), key=lambda sizes: sizes["batch"])
        outputs = {name: values for name, values in self.expected.items() if name.endswith(f" {label(sizes)}")}
        if (distance := sensitivity(outputs, sizes["batch"])) < LEAST_SENSITIVITY:
            raise ValueError(f"the outputs for two samples differ by only {distance:.1e}")

    def _pytorch(self, network: Network, device: str, dtype: torch.dtype) -> Arrays:
        def run(inputs: Arrays) -> Arrays:
            tensors = [torch.from_numpy(values).to(device) for values in inputs.values()]
            outputs = network.named_outputs(*(x.to(dtype) if x.is_floating_point() else x for x in tensors))
            self.output_names = list(outputs)
            return {name: tensor.float().cpu().numpy() for name, tensor in outputs.items()}

        return self.collect(run)

    def _attempt(self, dtype: torch.dtype) -> Arrays | None:
        """PyTorch on the device of the sweep. Some models make tensors of a fixed type or on a fixed device."""
        try:
            return self._pytorch(converted(self._network, self._device, dtype), self._device, dtype)
        except Exception as error:
            describe(error)
            return None
        finally:
            torch.cuda.empty_cache()

    def rounded_otherwise(self, precision: str) -> Arrays | None:
        if precision == "fp32":
            return self._attempt(torch.float64)
        # On most CPUs, PyTorch's FP16 convolutions take a hundred times as long as those in FP32.
        on_gpu = self._attempt(torch.float16) if self._device != "cpu" else None
        return on_gpu or self._pytorch(_rounding_to_half(self._network), "cpu", torch.float32)

    @functools.cached_property
    def onnx_runtime(self) -> Arrays | None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = ONNX_RUNTIME_THREADS
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        # Its fusions have faults of their own.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        try:
            session = onnxruntime.InferenceSession(self._path, options, providers=["CPUExecutionProvider"])
            used = [port.name for port in session.get_inputs()]

            def run(inputs: Arrays) -> Arrays:
                outputs = session.run(None, {name: inputs[name] for name in used})
                return dict(zip(self.output_names, outputs, strict=True))

            return self.collect(run)
        except Exception as error:
            describe(error)
            return None
