"""One caller's way to run an engine."""

import os
import threading
import weakref
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, Protocol

from propfan import _arguments, _native
from propfan._descriptions import Layer, LayerTime, Port
from propfan._error import Error
from propfan._tensors import borrow_input, borrow_output, to_result
from propfan._types import Shape


class Event(Protocol):
    """Such as `threading.Event`."""

    def is_set(self) -> bool: ...


class Context:
    """Holds one caller's buffers and state; `Engine.make_context` makes one. Threads that share it take turns."""

    __module__ = "propfan"

    def __init__(self, context: _native.Context, inputs: Sequence[Port], outputs: Sequence[Port]) -> None:
        self._context = context
        self._ports = (inputs, outputs)
        self._lock = threading.Lock()
        self._dtypes = {port.name: port.dtype for port in inputs}
        self._sequences = {port.name for port in inputs if port.kind == "sequence"}
        self._tensors_only = all(port.kind == "tensor" and not port.optional for port in (*inputs, *outputs))
        self._in_use: object = None
        _contexts.add(self)

    def run(
        self, inputs: Mapping[str, Any], *, timeout: float | None = None, cancel: Event | None = None
    ) -> dict[str, Any]:
        """Runs the model and returns its outputs by name, in the model's order.

        An input is a NumPy array or any DLPack tensor; a sequence is a list of them, and an empty optional is None.
        The results are NumPy arrays if all inputs were on the host, else `Tensor`s on the engine's device.

        The run stops with an `Error` after `timeout` seconds, or soon after `cancel`, a `threading.Event`, is set.
        """
        stop = _stop(timeout, cancel)
        with self._lock:
            if self._tensors_only:
                return {name: to_result(value) for name, value in self._context.run(self._borrow(inputs), stop).items()}
            values = {name: self._value(name, value) for name, value in _arguments.by_name("inputs", inputs).items()}
            return {name: to_result(value) for name, value in self._context.run_values(values, stop).items()}

    def enqueue(
        self,
        inputs: Mapping[str, Any],
        outputs: Mapping[str, Any],
        stream: object = None,
        *,
        timeout: float | None = None,
        cancel: Event | None = None,
    ) -> None:
        """Starts a run on the caller's buffers, which must stay alive and untouched until it is finished.

        Every output needs a dense buffer of its type, whose shape only states its capacity. `stream` is a CUDA
        stream of PyTorch or CuPy, or a handle as an int; None is the legacy default stream. `timeout` and `cancel`
        are as for `run`, and hold until this call returns.
        """
        handle = _arguments.stream_handle(stream)
        sources = self._borrow(inputs, handle)
        targets = {n: borrow_output(n, buffer, handle) for n, buffer in _arguments.by_name("outputs", outputs).items()}
        with self._lock:
            self._context.enqueue(sources, targets, handle, _stop(timeout, cancel))
            self._in_use = (sources, targets)

    def wait(self) -> dict[str, Shape]:
        """Waits for the last `enqueue` and returns its outputs' shapes. Raises errors that were found on the device."""
        with self._lock:
            try:
                return self._context.wait()
            finally:
                self._in_use = None

    def time(self, inputs: Mapping[str, Any], runs: int, warmups: int = 10) -> list[float]:
        """Milliseconds for each of `runs` runs after `warmups` untimed ones, with inputs and outputs on the device."""
        counts = _arguments.count("runs", runs, 31), _arguments.count("warmups", warmups, 31)
        with self._lock:
            return self._context.time(self._borrow(inputs), *counts)

    def profile(self, inputs: Mapping[str, Any], runs: int = 10) -> list[LayerTime]:
        """The time of each layer that runs for these inputs. Layers are timed one by one, so the sum is not `time`."""
        with self._lock:
            times = self._context.profile(self._borrow(inputs), _arguments.count("runs", runs, 31))
        return [LayerTime(Layer(*time[0]), *time[1:]) for time in times]

    def bind(self, input: str, tensor: object) -> None:
        """Keeps a copy of `tensor` on the device, for every run that leaves that input out."""
        name = _arguments.text("input", input)
        with self._lock:
            self._context.bind(name, borrow_input(name, tensor, self._dtypes.get(name)))

    def carry(self, output: str, input: str) -> None:
        """Makes `output` of each run the `input` of the next, with no copy, unless that run is given the input.

        The first run needs it given or bound. `run` no longer returns the output, and `enqueue` needs no buffer for it.
        """
        with self._lock:
            self._context.carry(_arguments.text("output", output), _arguments.text("input", input))

    def carry_cache(self) -> list[str]:
        """Carries a decoder's cache by its usual names, as `present.0.key` to `past_key_values.0.key`.

        Returns the inputs' names. Unless bound, they start empty. It also sets a merged decoder's `use_cache_branch`.
        """
        with self._lock:
            return self._context.carry_cache()

    def reset(self) -> None:
        """Forgets the carried values, so that the next run is a first one."""
        with self._lock:
            self._context.reset()

    def clone(self, device: str | None = None) -> "Context":
        """A context with copies of this one's bound and carried values, on the same engine or on its clone."""
        with self._lock:
            return Context(self._context.clone("" if device is None else str(device)), *self._ports)

    def set_scratch(self, address: int | None, size: int = 0) -> None:
        """Uses `size` bytes of the caller's device memory for temporaries; None goes back to the context's own.

        The address must be a multiple of 256, and `Engine.scratch_bytes` gives the size.
        """
        memory = _arguments.count("address", 0 if address is None else address, 64), _arguments.count("size", size)
        with self._lock:
            self._context.set_scratch(*memory)

    def release_memory(self) -> None:
        """Waits for the last run and frees the memory that the next one can allocate again."""
        with self._lock:
            self._context.release_memory()

    def seed(self, seed: int) -> None:
        """Restarts the generator that random operators draw from."""
        with self._lock:
            self._context.seed(_arguments.count("seed", seed, 64))

    def _enqueue_in_stream_order(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any], stream: int) -> None:
        """`enqueue` for PyTorch's tensors, with new ones as `outputs`. It keeps alive only what is on the host.

        PyTorch reuses a GPU's memory in the order of its stream. Were the last run's tensors held, the next run's would
        always have other addresses, and its CUDA graph would have to be patched.
        """
        sources = {name: borrow_input(name, value, None, stream) for name, value in inputs.items()}
        targets = {name: _native.borrow_dlpack(buffer, stream) for name, buffer in outputs.items()}
        with self._lock:
            self._context.enqueue(sources, targets, stream, ())
            self._in_use = [sources[name] for name, value in inputs.items() if not getattr(value, "is_cuda", False)]

    def _borrow(self, inputs: Mapping[str, Any], stream: int = 0) -> dict[str, _native.Borrowed]:
        items = _arguments.by_name("inputs", inputs).items()
        return {name: borrow_input(name, value, self._dtypes.get(name), stream) for name, value in items}

    def _value(self, name: str, value: object) -> _native.Borrowed | list[_native.Borrowed] | None:
        if value is None:
            return None
        if name not in self._sequences:
            return borrow_input(name, value, self._dtypes.get(name))
        if not isinstance(value, list | tuple):
            raise Error("invalid_input", f"input '{name}': expected a list of tensors, got {type(value).__name__}")
        return [borrow_input(name, item, self._dtypes[name]) for item in value]


_contexts: "weakref.WeakSet[Context]" = weakref.WeakSet()


def _unlock_contexts() -> None:
    """A forked child lacks the threads that were using them."""
    for context in _contexts:
        context._lock = threading.Lock()


os.register_at_fork(after_in_child=_unlock_contexts)


def _stop(timeout: object, cancel: Event | None) -> "_native.Stop":
    if timeout is None and cancel is None:
        return ()
    if timeout is not None and not isinstance(timeout, Real):
        raise _arguments.refuse("timeout", "a number of seconds", timeout)
    if cancel is not None and not hasattr(cancel, "is_set"):
        raise _arguments.refuse("cancel", "a threading.Event", cancel)
    if cancel is not None and cancel.is_set():
        raise Error("cancelled", "the run was cancelled")
    return None if timeout is None else float(timeout), None if cancel is None else cancel.is_set
