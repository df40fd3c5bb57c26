"""Propfan as an execution provider of ONNX Runtime.

`enable()` makes every session of the process use it. So does this, for a program that stays as it is:

    python -m propfan.provider [--OPTION=VALUE ...] (SCRIPT | -m MODULE) [ARGUMENT ...]
"""

import functools
import os
import runpy
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from propfan import _arguments
from propfan._error import Error
from propfan._protobuf import field
from propfan._session import Provider, with_options

try:
    import onnxruntime
except ImportError as error:
    raise ImportError(f"propfan.provider needs ONNX Runtime ({error}): pip install 'propfan[onnxruntime]'") from error

__all__ = ["CPU_NAME", "NAME", "disable", "enable", "library_path", "register"]

NAME = "PropfanExecutionProvider"
"""Runs on a GPU where one is usable, else on the CPU."""
CPU_NAME = "PropfanCpuExecutionProvider"

_CUDA = "CUDAExecutionProvider"
_TENSORRT = "TensorrtExecutionProvider"

_Session = onnxruntime.InferenceSession
_open, _set_providers = _Session.__init__, _Session.set_providers


def library_path() -> str:
    """The file that ONNX Runtime loads, in any language."""
    package = Path(__file__).resolve().parent
    in_wheel, in_build_folder = (root / "lib/libpropfan_provider.so" for root in (package, package.parents[1]))
    return str(in_wheel if in_wheel.exists() else in_build_folder)


def register() -> None:
    """Lets a session name `NAME` or `CPU_NAME` among its providers. It changes no other session."""
    if not _devices(NAME):
        onnxruntime.register_execution_provider_library(NAME, library_path())


def enable(device: str | None = None, **options: object) -> None:
    """Puts Propfan first among the providers of every `onnxruntime.InferenceSession` that is made from now on.

    Args:
        device: "auto", "cpu", "cuda" or "cuda:N". The default is $PROPFAN_DEVICE, else "auto".
        options: the provider's, such as `precision="fp16"`.
    """
    register()
    name, chosen = _choose(str(device or os.environ.get("PROPFAN_DEVICE") or "auto"))
    chosen |= {key: _to_text(value) for key, value in options.items()}
    _check(name, chosen)

    @functools.wraps(_open)
    def open_session(
        self: Any,
        path_or_bytes: object,
        sess_options: Any = None,
        providers: Any = None,
        provider_options: Any = None,
        **more: object,
    ) -> None:
        # A list would take the place of the providers that the session's options hold.
        if providers or not (sess_options and sess_options.has_providers()):
            providers, provider_options = _put_first(name, chosen, sess_options, providers, provider_options), None
        _open(self, path_or_bytes, sess_options, providers, provider_options, **more)

    @functools.wraps(_set_providers)
    def set_providers(self: Any, providers: Any = None, provider_options: Any = None) -> None:
        _set_providers(self, _put_first(name, chosen, self.get_session_options(), providers, provider_options))

    # The class itself changes, since libraries import it by name and derive from it.
    _Session.__init__, _Session.set_providers = open_session, set_providers


def disable() -> None:
    """Undoes `enable` for the sessions that are made from now on."""
    _Session.__init__, _Session.set_providers = _open, _set_providers


def _devices(name: str) -> list[str]:
    return [device.ep_metadata["device"] for device in onnxruntime.get_ep_devices() if device.ep_name == name]


def _choose(device: str) -> tuple[str, dict[str, str]]:
    if device == "cpu" or (device == "auto" and _devices(NAME) == ["cpu"]):
        return CPU_NAME, {}
    kind, _, index = device.partition(":")
    if device != "auto" and not (kind == "cuda" and (index or "0").isdecimal()):
        raise _arguments.refuse("device", '"auto", "cpu", "cuda" or "cuda:N"', device)
    if device != "auto" and f"cuda:{index or 0}" not in _devices(NAME):
        raise Error("device", f"cannot use {device}; `propfan devices` says why")
    return NAME, {"device_id": index} if index else {}


def _to_text(value: object) -> str:
    """Writes `dims={"batch": (1, 8, 64)}` as "batch=1:8:64"."""
    if isinstance(value, Mapping):
        return ",".join(f"{key}={_to_text(item)}" for key, item in value.items())
    return ":".join(map(str, value)) if isinstance(value, tuple) else str(value)


def _check(name: str, options: Mapping[str, str]) -> None:
    """Opens a model with no nodes. A session that met a bad option later would go on without Propfan."""
    port = field(1, b"x") + field(2, field(1, field(1, 1)))
    model = field(1, 8) + field(8, field(2, 17)) + field(7, field(2, b"empty") + field(11, port) + field(12, port))
    try:
        _open(_Session.__new__(_Session), model, None, [(name, dict(options))], enable_fallback=False)
    except Exception as error:  # those of ONNX Runtime have no narrower base
        raise Error("invalid_argument", str(error).rpartition("Propfan: ")[2].strip()) from None


def _put_first(
    name: str,
    chosen: Mapping[str, str],
    sess_options: Any,
    providers: Sequence[Provider] | None,
    provider_options: Sequence[Mapping[str, Any]] | None,
) -> list[tuple[str, dict[str, Any]]]:
    """What a session asks of the providers that Propfan stands in for counts, unless `chosen` says otherwise."""
    asked = {key: dict(value) for key, value in with_options(providers or [], provider_options)}
    # ONNX Runtime cannot save a model that a provider has compiled.
    if NAME in asked or CPU_NAME in asked or (sess_options and sess_options.optimized_model_filepath):
        return list(asked.items())
    inherited = {
        key: value for key, value in asked.get(_CUDA, {}).items() if key in ("device_id", "user_compute_stream")
    }
    inherited |= asked.pop(_TENSORRT, {})
    if f"cuda:{inherited.get('device_id')}" not in _devices(name):
        inherited.pop("device_id", None)
    inherited["threads"] = getattr(sess_options, "intra_op_num_threads", 0)
    if _CUDA not in onnxruntime.get_available_providers():
        asked.pop(_CUDA, None)
    return [(name, inherited | dict(chosen)), *asked.items()]


def _main(words: list[str]) -> None:
    if words[:1] in (["-h"], ["--help"]):
        print(__doc__)
        return
    options = {}
    while words and words[0].startswith("--") and "=" in words[0]:
        key, _, value = words.pop(0).removeprefix("--").partition("=")
        options[key.replace("-", "_")] = value
    is_module = words[:1] == ["-m"]
    program = words[1:] if is_module else words
    try:
        if not program or program[0].startswith("-"):
            raise Error("invalid_argument", f"expected options with their values, then a program\n\n{__doc__}")
        if not is_module and not os.path.exists(program[0]):
            raise Error("io", f"there is no script '{program[0]}'")
        # Not this copy, which is __main__: the program may import the module too.
        from propfan import provider

        provider.enable(**options)
    except Error as error:
        print(f"propfan.provider: {error}", file=sys.stderr)
        sys.exit(2)
    sys.argv = program
    if is_module:
        runpy.run_module(program[0], run_name="__main__", alter_sys=True)
        return
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(program[0]))
    runpy.run_path(program[0], run_name="__main__")


if __name__ == "__main__":
    _main(sys.argv[1:])
