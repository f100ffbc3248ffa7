"""Rules for an ensemble: its own wiring, and how it fits its members."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from validator.core.tensors import VARIABLE, fits
from validator.lint.findings import Caution, Error, Problems
from validator.repository.config import ModelConfig
from validator.repository.config.traits import backend_shape, type_name, with_members
from validator.repository.folder import ModelFolder

Models = Mapping[str, ModelFolder | None]
"""By folder name. None where the folder could not be read, which has its own finding."""


def check_ensemble_graph(model: ModelFolder) -> Problems:
    config = model.config
    if model.is_ensemble != (config.platform == "ensemble"):
        yield Error.ENSEMBLE_GRAPH, 'platform: "ensemble" and `ensemble_scheduling` go together; add the other'
    elif model.is_ensemble:
        for complaint in list(_form(config)) or _flow(config):
            yield Error.ENSEMBLE_GRAPH, complaint


def _form(config: ModelConfig) -> Iterator[str]:
    for field, _ in config.ListFields():
        if field.name in ("instance_group", "optimization", "model_warmup"):
            yield f"an ensemble takes no `{field.name}`; move it to the members"
    if not config.ensemble_scheduling.step:
        yield "ensemble_scheduling has no step"
    for number, step in enumerate(config.ensemble_scheduling.step, start=1):
        for field_name in ("model_name", "input_map", "output_map"):
            if not getattr(step, field_name):
                yield f"step {number} needs `{field_name}`"


def _flow(config: ModelConfig) -> Iterator[str]:
    steps = config.ensemble_scheduling.step
    inputs, outputs = ({tensor.name for tensor in tensors} for tensors in (config.input, config.output))
    read = {name for step in steps for name in step.input_map.values()}
    written = Counter(name for step in steps for name in step.output_map.values())
    for name in sorted(name for name, count in written.items() if count > 1):
        yield f"tensor {name!r} is in more than one output_map; give each its own name"
    for name in sorted(inputs - read - set(written)):
        yield f"no step reads the input {name!r}; map it or remove it"
    for name in sorted(set(written) - read - outputs):
        yield f"nothing reads the tensor {name!r}; remove it from its output_map"
    if unwritten := sorted(((read - inputs) | (outputs - read)) - set(written)):
        yield from (f"no step writes the tensor {name!r}; check the names in the maps" for name in unwritten)
    elif stuck := sorted(set(written) - _reachable(config, inputs)):
        yield f"the steps that write {stuck} wait for each other"


def _reachable(config: ModelConfig, inputs: set[str]) -> set[str]:
    ready = set(inputs)
    for _ in config.ensemble_scheduling.step:
        for step in config.ensemble_scheduling.step:
            if ready.issuperset(step.input_map.values()):
                ready.update(step.output_map.values())
    return ready


class WithDefaultLimit(ModelFolder):
    """A member whose max_batch_size is not in its config, but comes from the server."""


@dataclass(frozen=True)
class _End:
    """One model's idea of an ensemble tensor."""

    model: ModelFolder
    data_type: int
    dims: list[int] | None

    @property
    def whole_shapes(self) -> list[list[int]]:
        batches = [self.model.config.max_batch_size > 0] if self.model.batch_size_is_final else [False, True]
        return [[VARIABLE] * batched + (self.dims or []) for batched in batches]


def check_members(ensemble: ModelFolder, models: Models, members: Mapping[str, Sequence[str]]) -> Problems:
    if ensemble.name in with_members(members[ensemble.name], members):
        yield Error.ENSEMBLE_MEMBER, "it contains itself, directly or through another ensemble"
        return
    own = (*ensemble.config.output, *ensemble.config.input)
    ends = {tensor.name: _End(ensemble, tensor.data_type, backend_shape(tensor)) for tensor in own}
    for step in ensemble.config.ensemble_scheduling.step:
        if step.model_name and step.model_name not in models:
            yield Error.ENSEMBLE_MEMBER, f"its member {step.model_name!r} is not in the repository"
        elif member := models.get(step.model_name):
            yield from _check_version(step, member)
            yield from _check_batch_size(ensemble, member)
            for complaint in (*_unmapped(step, member), *_conflicts(step, member, ends)):
                yield Error.ENSEMBLE_TENSOR, complaint
    for name in _joins_of_streams(ensemble, models):
        yield Error.ENSEMBLE_GRAPH, f"{name} joins tensors that do not come from the same decoupled model"


def _check_version(step: Any, member: ModelFolder) -> Problems:
    if step.model_version != -1 and member.versions and step.model_version not in member.versions:
        asked = f"asks for version {step.model_version}" if step.model_version else "has no model_version"
        yield (
            Error.ENSEMBLE_MEMBER,
            (f"the step for {member.name!r} {asked}, and {member.versions} is served; -1 takes the newest"),
        )


def _check_batch_size(ensemble: ModelFolder, member: ModelFolder) -> Problems:
    outer, inner = ensemble.config.max_batch_size, member.config.max_batch_size
    if 0 < inner < outer and isinstance(member, WithDefaultLimit):
        yield (
            Error.ENSEMBLE_BATCH_SIZE,
            (
                f"its max_batch_size is {outer}, but its member {member.name!r} has none, so Triton fills in its "
                f"default-max-batch-size, {inner}; write `max_batch_size: {outer}` in the member's config"
            ),
        )
    elif 0 < inner < outer:
        yield (
            Error.ENSEMBLE_BATCH_SIZE,
            (f"its max_batch_size is {outer}, but its member {member.name!r} allows {inner}; lower it to {inner}"),
        )
    elif outer == 0 and inner == 1 and any(tensor.dims[:1] == [VARIABLE] for tensor in ensemble.config.input):
        yield Caution.ENSEMBLE_UNBOUNDED, f"it takes any batch, but its member {member.name!r} refuses more than 1"


def _unmapped(step: Any, member: ModelFolder) -> Iterator[str]:
    config = member.config
    for kind, mapped, tensors in (("input", step.input_map, config.input), ("output", step.output_map, config.output)):
        names = [tensor.name for tensor in tensors]
        left_to_backend = member.may_add_anything or (not names and config.backend in ("tensorrt", "onnxruntime"))
        for name in [] if left_to_backend else sorted(set(mapped) - set(names)):
            yield f"its member {member.name!r} has no {kind} {name!r}, only {names}"
    for tensor in config.input:
        if tensor.name not in step.input_map and not tensor.optional:
            yield f"no tensor is mapped to the input {tensor.name!r} of its member {member.name!r}"


def _conflicts(step: Any, member: ModelFolder, ends: dict[str, _End]) -> Iterator[str]:
    """Like Triton, compares each mention of a tensor with the first, which `ends` collects."""
    for mapped, tensors in ((step.input_map, member.config.input), (step.output_map, member.config.output)):
        for tensor in (tensor for tensor in tensors if tensor.name in mapped):
            name, this = mapped[tensor.name], _End(member, tensor.data_type, list(tensor.dims) or None)
            first = ends.setdefault(name, this)
            if first.data_type and this.data_type and first.data_type != this.data_type:
                there, here = type_name(first.data_type), type_name(this.data_type)
            elif not _shapes_agree(first, this):
                there, here = str(first.whole_shapes[0]), str(this.whole_shapes[0])
            else:
                continue
            yield f"tensor {name!r} is {there} in {first.model.name!r} and {here} in {member.name!r}"


def _shapes_agree(one: _End, other: _End) -> bool:
    if one.dims is None or other.dims is None or fits(one.dims, other.dims):
        return True
    return any(fits(left, right) for left in one.whole_shapes for right in other.whole_shapes)


def _joins_of_streams(ensemble: ModelFolder, models: Models) -> Iterator[str]:
    """A decoupled step answers any number of times, so its tensors cannot be paired with anyone else's."""
    config = ensemble.config
    streams = {tensor.name: 0 for tensor in config.input}
    waiting = dict(enumerate(config.ensemble_scheduling.step, start=1))
    while ready := [number for number, step in waiting.items() if set(step.input_map.values()) <= set(streams)]:
        step = waiting.pop(ready[0])
        sources = {streams[name] for name in step.input_map.values()}
        if len(sources) > 1:
            yield f"the step for {step.model_name!r}"
        member = models.get(step.model_name)
        stream = ready[0] if member and member.config.model_transaction_policy.decoupled else max(sources, default=0)
        streams.update(dict.fromkeys(step.output_map.values(), stream))
    if len({streams[tensor.name] for tensor in config.output if tensor.name in streams}) > 1:
        yield "its output"
