"""The shapes that an ONNX model with the TensorRT accelerator runs without building another engine."""

import re
from collections.abc import Collection, Mapping

from validator.modelconfig import ModelConfig
from validator.modelconfig.traits import is_plan, uses_tensorrt
from validator.tensors import VARIABLE, Shape

Profile = Mapping[str, tuple[Shape, Shape]]
"""The smallest and the largest shape of each input, batch axis included."""

_SHAPE = re.compile(r"(.+):(\d{1,19}(?:x\d{1,19})*)")


def builds_on_demand(config: ModelConfig) -> bool:
    return uses_tensorrt(config) and not is_plan(config)


def declared_profile(config: ModelConfig) -> Profile | None:
    """None if it leaves out an input whose shape can vary: ONNX Runtime then rebuilds at each new extreme."""
    accelerators = config.optimization.execution_accelerators.gpu_execution_accelerator
    parameters = next(dict(each.parameters) for each in accelerators if each.name == "tensorrt")
    lowest, highest = (_shapes(parameters.get(f"trt_profile_{end}_shapes", "")) for end in ("min", "max"))
    profile = {}
    for tensor in config.input:
        ends = lowest.get(tensor.name, ()), highest.get(tensor.name, ())
        batch_axes = int(config.max_batch_size > 0)
        if all(len(end) == batch_axes + len(tensor.dims) for end in ends):
            profile[tensor.name] = ends
        elif all(ends) and VARIABLE not in tensor.dims:  # A `reshape` lies between, and only the batch varies.
            profile[tensor.name] = (*ends[0][:batch_axes], *tensor.dims), (*ends[1][:batch_axes], *tensor.dims)
        elif config.max_batch_size > 1 or VARIABLE in tensor.dims:
            return None
    return profile


def profile_of_sizes(config: ModelConfig, sizes: Collection[int]) -> Profile:
    """For a model of fixed dimensions."""
    return {tensor.name: ((min(sizes), *tensor.dims), (max(sizes), *tensor.dims)) for tensor in config.input}


def _shapes(text: str) -> dict[str, Shape]:
    """From `ids:1x16,mask:1x16`. A name comes again for each further profile, and the first one counts."""
    matches = filter(None, (_SHAPE.fullmatch(part.strip()) for part in reversed(text.split(","))))
    return {match[1]: tuple(map(int, match[2].split("x"))) for match in matches}
