"""Builds a plan with NVIDIA's TensorRT for RTX, which needs no GPU for that."""

from collections.abc import Iterator
from typing import Any

from propfan._engine import Engine
from propfan._error import Error


def build_plan(onnx_path: str, engine: Engine, workspace_bytes: int | None) -> bytes:
    """The file has the precision as casts or Q/DQ nodes. `engine`, from the same model, has the profiles."""
    try:
        import tensorrt_rtx_bindings as trt
    except ImportError as error:
        raise Error("invalid_argument", f"a plan needs TensorRT ({error}): pip install 'propfan[tensorrt]'") from None

    problems: list[str] = []

    class Logger(trt.ILogger):  # type: ignore[misc]
        def log(self, severity: Any, message: str) -> None:
            if severity in (trt.ILogger.INTERNAL_ERROR, trt.ILogger.ERROR):
                problems.append(message)

    logger = Logger()
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(onnx_path):
        reasons = [str(parser.get_error(index)) for index in range(parser.num_errors)]
        raise Error("unsupported", "TensorRT cannot read the model:\n" + "\n".join(reasons or problems))

    config = builder.create_builder_config()
    (config.set_flag if engine.precision == "tf32" else config.clear_flag)(trt.BuilderFlag.TF32)
    if workspace_bytes is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, workspace_bytes)
    for profile in make_profiles(builder, network, engine):
        config.add_optimization_profile(profile)
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise Error("unsupported", "TensorRT cannot build the model:\n" + "\n".join(problems))
    return bytes(plan)


def make_profiles(builder: Any, network: Any, engine: Engine) -> Iterator[Any]:
    values = {port.name: port.values for port in engine.inputs}
    for ranges in engine.info.profiles:
        profile = builder.create_optimization_profile()
        for tensor in map(network.get_input, range(network.num_inputs)):
            if tensor.is_shape_tensor:
                if not (sizes := values[tensor.name]):
                    raise Error(
                        "invalid_argument", f"input '{tensor.name}' holds sizes; give their range with --values"
                    )
                profile.set_shape_input(tensor.name, *sizes)
            elif tensor.name in ranges:
                profile.set_shape(tensor.name, *ranges[tensor.name])
        yield profile
