"""Compile an ONNX file in this process."""

from pathlib import Path
from typing import Any

from validator.core.files import write_whole
from validator.engines import device
from validator.engines.facts import BuildFailed
from validator.engines.library import logger, take_errors, tensorrt, toolchain
from validator.engines.options import BuildOptions


def build_plan(onnx_path: Path, options: BuildOptions, plan_path: Path, timing_cache: Path | None = None) -> None:
    trt, tools = tensorrt(), toolchain()
    device.activate()
    builder = trt.Builder(logger())
    weak = tools.weakly_typed and not options.strongly_typed
    network = builder.create_network(0 if weak else 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger())
    # From the file, because external weights are found relative to it.
    if not parser.parse_from_file(str(onnx_path)):
        reasons = "; ".join(str(parser.get_error(index)) for index in range(min(parser.num_errors, 3)))
        raise BuildFailed(f"TensorRT cannot parse the graph: {reasons or take_errors()}")
    config = _configure(builder, options, weak)
    # TensorRT-RTX times no kernels, so it has nothing to keep.
    cache = _attach_cache(config, timing_cache) if timing_cache and trt.__name__ == "tensorrt" else None
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise BuildFailed(f"TensorRT cannot build the engine: {take_errors()}")
    write_whole(plan_path, plan)
    if timing_cache and cache is not None:
        write_whole(timing_cache, config.get_timing_cache().serialize())


def _configure(builder: Any, options: BuildOptions, weakly_typed: bool) -> Any:
    trt, config = tensorrt(), builder.create_builder_config()
    for flag in options.precision_flags if weakly_typed else ():
        config.set_flag(getattr(trt.BuilderFlag, flag.upper()))
    if not options.tf32:
        config.clear_flag(trt.BuilderFlag.TF32)
    if options.optimization_level is not None:
        config.builder_optimization_level = options.optimization_level
    if options.max_aux_streams is not None:
        config.max_aux_streams = options.max_aux_streams
    for ranges in options.profiles:
        profile = builder.create_optimization_profile()
        for name, shapes in ranges.items():
            try:
                profile.set_shape(name, *shapes)
            except (ValueError, RuntimeError) as error:
                raise BuildFailed(f"TensorRT refuses the shapes {shapes} for {name}: {error}") from None
        config.add_optimization_profile(profile)
    return config


def _attach_cache(config: Any, path: Path) -> Any:
    """The config does not own the cache, so the caller keeps it until the build is over."""
    cache = config.create_timing_cache(path.read_bytes() if path.exists() else b"")
    return cache if cache is not None and config.set_timing_cache(cache, False) else None
