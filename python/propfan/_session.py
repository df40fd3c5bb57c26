"""An engine behind the interface of ONNX Runtime's InferenceSession."""

import os
import pathlib
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from propfan import _arguments
from propfan._build import ModelProto, build_or_load, is_engine, model_source
from propfan._descriptions import Port, devices
from propfan._error import Error
from propfan._metadata import ModelMetadata, read_metadata
from propfan._session_options import external_data_folder, is_session_options, refuse_sizes_for_engine, with_overrides
from propfan._tensors import Tensor
from propfan._types import Buffer, Path

Provider: TypeAlias = str | tuple[str, Mapping[str, Any]]

_CPU = "CPUExecutionProvider"
_CUDA = "CUDAExecutionProvider"
_TENSORRT = "TensorrtExecutionProvider"

# Where ONNX's name for a type is not NumPy's.
_TYPE_NAMES = {"float32": "float", "float64": "double", "object": "string", "float8_e8m0fnu": "float8e8m0"}
_TYPE_NAMES["float4_e2m1fn"] = "float4e2m1"


@dataclass(frozen=True)
class NodeArg:
    """An input or output, as ONNX Runtime describes it."""

    name: str
    type: str
    """Such as "tensor(float)" or "seq(tensor(int64))"."""
    shape: list[int | str | None]


class InferenceSession:
    """Stands in for `onnxruntime.InferenceSession`. Any number of threads may use it at once.

    Args:
        path_or_bytes: what `build` or `load` takes.
        sess_options: ONNX Runtime's, of which `intra_op_num_threads`, `add_initializer` and the overrides of
            dimensions count.
        providers: the first one that this machine can serve chooses the device. Of their options, `device_id` and
            `trt_fp16_enable` count.
        enable_fallback: has no effect, since a session never changes its device by itself.
        options: those of `build`, which beat all the above.
    """

    __module__ = "propfan"

    def __init__(
        self,
        path_or_bytes: Path | Buffer | ModelProto,
        sess_options: object = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        enable_fallback: bool = True,
        **options: Any,
    ) -> None:
        source = model_source(path_or_bytes)
        implied = _choose(with_options(providers, provider_options)) if providers else {}
        is_built = is_engine(source)
        if is_built:
            implied.pop("precision", None)
        elif is_session_options(sess_options):
            if folder := external_data_folder(sess_options):
                implied["external_data_dir"] = folder
            elif isinstance(source, str):
                implied["external_data_dir"] = os.path.dirname(os.path.join(os.getcwd(), source))
            source = _overridden(source, sess_options)
        implied["threads"] = getattr(sess_options, "intra_op_num_threads", 0)
        self.engine = build_or_load(source, **(implied | options))
        if is_built and is_session_options(sess_options):
            refuse_sizes_for_engine(self.engine.inputs, sess_options)
        self._metadata = None if is_built else read_metadata(source)

    def run(
        self, output_names: Collection[str] | None, input_feed: Mapping[str, Any], run_options: object = None
    ) -> list[Any]:
        """Returns the named outputs, or all for None, on the host. `run_options` is ignored."""
        known = [port.name for port in self.engine.outputs]
        if isinstance(output_names, str) or not isinstance(output_names, Collection | None):
            raise _arguments.refuse("output_names", "a list of names, or None", output_names)
        for name in output_names or ():
            if name not in known:
                raise Error("invalid_argument", f"the model has no output {name!r}; it has {known}")
        outputs = self.engine.run(input_feed)
        return [_on_host(outputs[name]) for name in output_names or known]

    def get_inputs(self) -> list[NodeArg]:
        """The `name`, `type` and `shape` of each, in the model's order."""
        return [_describe(port) for port in self.engine.inputs]

    def get_outputs(self) -> list[NodeArg]:
        """As `get_inputs`."""
        return [_describe(port) for port in self.engine.outputs]

    def get_providers(self) -> list[str]:
        """ONNX Runtime's names for the device in use."""
        return [_CUDA, _CPU] if self.engine.device.startswith("cuda") else [_CPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """By the names from `get_providers`. Only a GPU has an option, its `device_id`."""
        index = self.engine.device.partition(":")[2]
        return {name: {"device_id": index} if name == _CUDA else {} for name in self.get_providers()}

    def get_modelmeta(self) -> ModelMetadata:
        """What the ONNX model says of itself."""
        if self._metadata is None:
            raise Error("unsupported", "an engine keeps no metadata; give the session the ONNX model's file or bytes")
        return self._metadata

    def set_providers(
        self, providers: Sequence[Provider] | None = None, provider_options: Sequence[Mapping[str, Any]] | None = None
    ) -> None:
        """Moves the engine to the device that these choose. Its precision cannot change."""
        if not providers:
            return
        chosen = _choose(with_options(providers, provider_options))
        if chosen.get("precision", self.engine.precision) != self.engine.precision:
            raise Error("unsupported", "set_providers cannot change the precision; make a new session")
        self.engine = self.engine.clone(chosen["device"])


def _overridden(source: str | bytes, sess_options: object) -> str | bytes:
    try:
        model = source if isinstance(source, bytes) else pathlib.Path(source).read_bytes()
    except OSError:
        return source  # `build` says what is wrong
    can_read_again = isinstance(source, str) and os.path.isfile(source)
    return with_overrides(model, sess_options) or (source if can_read_again else model)


def with_options(
    providers: Sequence[Provider], options: Sequence[Mapping[str, Any]] | None
) -> list[tuple[str, Mapping[str, Any]]]:
    if isinstance(providers, str) or not isinstance(providers, Sequence):
        raise _arguments.refuse("providers", "a list of names or of (name, options)", providers)
    if options and len(options) != len(providers):
        raise _arguments.refuse("provider_options", "one dict for each provider", options)
    pairs = []
    for index, provider in enumerate(providers):
        match provider:
            case str():
                pairs.append((provider, _arguments.by_name("provider_options", options[index] if options else {})))
            case (str(name), Mapping() as own):
                pairs.append((name, own))
            case _:
                raise _arguments.refuse("providers", "a name or (name, options)", provider)
    return pairs


def _choose(providers: list[tuple[str, Mapping[str, Any]]]) -> dict[str, Any]:
    """As in ONNX Runtime, a provider that cannot be served gives a warning, and the CPU is the last resort."""
    for name, options in providers:
        if name == _CPU:
            break
        problem = "it runs on NVIDIA GPUs and the CPU"
        if name in (_CUDA, _TENSORRT):
            device = f"cuda:{options.get('device_id', 0)}"
            problem = next((info.problem for info in devices() if info.device == device), f"there is no {device}")
            if not problem:
                half = str(options.get("trt_fp16_enable")).lower() in ("1", "true")
                return {"device": device} | ({"precision": "fp16"} if half else {})
        warnings.warn(f"Propfan cannot serve {name}: {problem}", stacklevel=3)
    return {"device": "cpu"}


def _describe(port: Port) -> NodeArg:
    element = "undefined" if port.dtype is None else _TYPE_NAMES.get(port.dtype.name, port.dtype.name.replace("_", ""))
    text = f"seq(tensor({element}))" if port.kind == "sequence" else f"tensor({element})"
    shape = [] if port.kind == "sequence" else list(port.shape or ())
    return NodeArg(port.name, f"optional({text})" if port.optional else text, shape)


def _on_host(value: Any) -> Any:
    if isinstance(value, list):
        return [_on_host(item) for item in value]
    return value.numpy() if isinstance(value, Tensor) else value
