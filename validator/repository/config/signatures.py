"""Compare a config's tensors with those of a model file."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from validator.core.tensors import TRITON_NAMES, VARIABLE, Signature, TensorSpec
from validator.repository.config import ModelConfig
from validator.repository.config.traits import backend_shape, type_name


@dataclass(frozen=True)
class Pair:
    kind: str
    declared: Any
    """The config's entry."""
    actual: TensorSpec
    """The file's tensor, batch axis included."""

    def __str__(self) -> str:
        return f"{self.kind} {self.actual.name!r}"

    def whole_shape(self, batched: bool) -> list[int]:
        return [VARIABLE] * batched + backend_shape(self.declared)

    def type_difference(self) -> str | None:
        actual = config_type(self.actual)
        if not self.declared.data_type or type_name(self.declared.data_type) == actual:
            return None
        return f"{self} is {actual}, and the config says {type_name(self.declared.data_type)}"

    def onnx_backend_accepts(self, batched: bool, *, exactly: bool = False) -> bool:
        """The config may fix a size that the file leaves open, unless `exactly`, but never the other way round."""
        declared, actual = self.whole_shape(batched), self.actual.shape
        return len(declared) == len(actual) and all(
            size == said or (size == VARIABLE and not exactly) for size, said in zip(actual, declared, strict=True)
        )

    def shape_difference(self, batched: bool) -> str:
        axis = " with the batch axis" if batched else ""
        return f"{self} is {list(self.actual.shape)}, and the config makes it {self.whole_shape(batched)}{axis}"


def config_type(spec: TensorSpec) -> str:
    return "TYPE_" + TRITON_NAMES.get(spec.dtype, str(spec.dtype)).replace("BYTES", "STRING")


def shaped_pairs(config: ModelConfig, signature: Signature) -> list[Pair]:
    """The pairs whose shapes can be compared: not those that are ragged, scattered or left to the backend."""
    scattered = {name for entry in config.batch_output for name in entry.target_name}
    return [
        pair
        for pair in pairs(config, signature)
        if pair.declared.dims
        and pair.actual.shape
        and pair.actual.name not in scattered
        and not (pair.actual.is_shape_tensor or pair.declared.is_shape_tensor)
        and not getattr(pair.declared, "allow_ragged_batch", False)
    ]


def pairs(config: ModelConfig, signature: Signature) -> Iterator[Pair]:
    for kind, declared, actual in _sides(config, signature):
        by_name = {spec.name: spec for spec in actual}
        yield from (Pair(kind, tensor, by_name[tensor.name]) for tensor in declared if tensor.name in by_name)


def absent_from_file(config: ModelConfig, signature: Signature, kind: str) -> Iterator[str]:
    declared, actual = next((declared, actual) for side, declared, actual in _sides(config, signature) if side == kind)
    names = [spec.name for spec in actual]
    for tensor in declared:
        # An optional input may override a weight, which is not among the file's inputs.
        if tensor.name not in names and not getattr(tensor, "optional", False):
            yield f"there is no {kind} {tensor.name!r}, only {names}"


def absent_from_config(config: ModelConfig, signature: Signature, kind: str) -> Iterator[str]:
    """Nothing if the config lists no tensor of this kind, since the backend then fills them all in."""
    batcher = config.sequence_batching
    declared, actual = next((declared, actual) for side, declared, actual in _sides(config, signature) if side == kind)
    covered = {
        *(tensor.name for tensor in (*declared, *batcher.control_input)),
        *(name for entry in config.batch_input for name in entry.target_name),
        *(name for state in batcher.state for name in (state.input_name, state.output_name)),
    }
    for spec in actual if declared else ():
        if spec.name not in covered:
            yield f"{kind} {spec.name!r} is missing from the config"


def name_and_type_differences(config: ModelConfig, signature: Signature) -> Iterator[str]:
    """A config may leave out outputs, but no input."""
    yield from absent_from_file(config, signature, "input")
    yield from absent_from_file(config, signature, "output")
    yield from absent_from_config(config, signature, "input")
    yield from filter(None, (pair.type_difference() for pair in pairs(config, signature)))


def _sides(config: ModelConfig, signature: Signature) -> tuple[tuple[str, Any, tuple[TensorSpec, ...]], ...]:
    return ("input", config.input, signature.inputs), ("output", config.output, signature.outputs)
