"""Rules for a TensorRT plan: for its header and, where TensorRT is there to read it, for the rest."""

from collections.abc import Iterator

from validator.core.errors import ValidatorError
from validator.core.tensors import VARIABLE, Signature, fits
from validator.engines.facts import PlanFacts
from validator.engines.inspection import built_with, describe_plan, is_rtx, why_no_tensorrt
from validator.lint.findings import Caution, Error, Problems
from validator.lint.layout import is_lfs_pointer
from validator.lint.releases import TENSORRT_VERSIONS
from validator.lint.scheduling import profile_number
from validator.repository.buckets.files import readable
from validator.repository.config.signatures import absent_from_config, absent_from_file, pairs, shaped_pairs
from validator.repository.config.traits import backend_shape
from validator.repository.folder import ModelFolder

_FIRST_COMPATIBLE = (8, 6)
"""No older TensorRT can build a version-compatible plan."""


def check_plan_versions(model: ModelFolder, release: str | None, version_compatible: bool) -> Problems:
    if model.config.backend != "tensorrt" or model.files_may_change or not release:
        return
    wanted = TENSORRT_VERSIONS[release]
    names = sorted({model.config.default_model_filename, *model.config.cc_model_filenames.values()})
    for version in model.versions:
        files = {f"{version}/{name}": model.folder / str(version) / name for name in names}
        plans = {shown: built_with(path) for shown, path in files.items() if path.is_file()}
        others = {shown: built for shown, built in plans.items() if built and _minor(built) != _minor(wanted)}
        # The header does not say whether a plan is version-compatible.
        older = [shown for shown, built in others.items() if _FIRST_COMPATIBLE <= _minor(built) < _minor(wanted)]
        # The server's GPU picks one of several plans, and may pick one that loads.
        may_load = len(others) < len(plans) or (version_compatible and bool(older))
        for shown, built in others.items():
            product = "TensorRT-RTX" if is_rtx(built) else "TensorRT"
            advice = "rebuild it in that image"
            if shown in older:
                flag = "" if version_compatible else ", and Triton and lint are told so (--version-compatible)"
                advice += f", unless it is version-compatible{flag}"
            yield (
                Caution.PLAN_VERSION if may_load else Error.PLAN_RELEASE,
                f"{shown} was built by {product} {built}, and Triton {release} has TensorRT {wanted}; {advice}",
            )


def _minor(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:2]))


def check_plans(model: ModelFolder) -> Problems:
    if model.config.backend != "tensorrt" or model.files_may_change or why_no_tensorrt():
        return
    for version in model.versions:
        path = model.file(version)
        if not path.is_file() or is_lfs_pointer(path):
            continue
        shown = f"{version}/{path.name}"
        file = readable(path)
        try:
            facts = describe_plan(file)
        except ValidatorError as error:
            # The server may have the TensorRT, the GPU or the plugin that this machine lacks.
            yield Caution.PLAN_UNREADABLE, f"the TensorRT here cannot read {shown}, so it went unchecked: {error}"
            continue
        for code, complaint in against_plan(model, facts):
            yield code, f"in {shown}, {complaint}"


def against_plan(model: ModelFolder, facts: PlanFacts) -> Problems:
    signature = Signature(facts.inputs, facts.outputs)
    shaped = shaped_pairs(model.config, signature)
    # With a limit of 0, dims that lack one axis make the backend turn batching on.
    batched = model.config.max_batch_size > 0 or any(
        len(pair.actual.shape) == len(backend_shape(pair.declared)) + 1 for pair in shaped
    )
    complaints = [
        *(complaint for kind in ("input", "output") for complaint in absent_from_file(model.config, signature, kind)),
        *(complaint for kind in ("input", "output") for complaint in absent_from_config(model.config, signature, kind)),
        *filter(None, (pair.type_difference() for pair in pairs(model.config, signature))),
        *(pair.shape_difference(batched) for pair in shaped if not fits(pair.actual.shape, pair.whole_shape(batched))),
    ]
    yield from ((Error.PLAN_MISMATCH, complaint) for complaint in complaints)
    if not complaints and facts.profiles:
        yield from _check_profiles(model, facts, batched)


def _check_profiles(model: ModelFolder, facts: PlanFacts, batched: bool) -> Problems:
    groups = [list(group.profile) or ["0"] for group in model.config.instance_group] or [["0"]]
    used = sorted({number for names in groups for name in names if (number := profile_number(name)) is not None})
    if absent := [number for number in used if number >= len(facts.profiles)]:
        yield Error.PLAN_MISMATCH, f"there is no profile {absent[0]}; the last is {len(facts.profiles) - 1}"
        return
    for number in used:
        yield from ((Error.PLAN_MISMATCH, text) for text in _outside_profile(model, facts, number, batched))
    limit = model.config.max_batch_size
    ranges = [span for number in used if (span := _batch_range(model, facts, number))]
    if limit <= 0 or not ranges:
        return
    if limit > (largest := max(high for _, high in ranges)):
        yield Error.PLAN_MISMATCH, f"the largest batch is {largest}, and max_batch_size is {limit}; lower it"
    elif limit < (needed := max(low for low, _ in ranges)):
        yield Error.PLAN_MISMATCH, f"a profile in use starts at batch {needed}, above max_batch_size, {limit}"
    elif (smallest := min(low for low, _ in ranges)) > 1:
        yield (
            Caution.PLAN_MIN_BATCH,
            f"the smallest batch is {smallest}: smaller requests fail, and so does a lower cap",
        )


def _outside_profile(model: ModelFolder, facts: PlanFacts, number: int, batched: bool) -> Iterator[str]:
    for pair in shaped_pairs(model.config, Signature(facts.inputs, ())):
        span = facts.profiles[number].get(pair.actual.name)
        sizes = zip(pair.whole_shape(batched), span.min, span.max, strict=False) if span else ()
        if span and any(size != VARIABLE and not low <= size <= high for size, low, high in sizes):
            yield (
                f"profile {number} takes {pair} from {list(span.min)} to {list(span.max)}, "
                f"and the config makes it {pair.whole_shape(batched)}"
            )


def _batch_range(model: ModelFolder, facts: PlanFacts, number: int) -> tuple[int, int] | None:
    """None where the first axis of some input is not the batch."""
    ragged = model.config.batch_input or any(tensor.allow_ragged_batch for tensor in model.config.input)
    shape_tensors = {spec.name for spec in facts.inputs if spec.is_shape_tensor}
    spans = [span for name, span in facts.profiles[number].items() if span.min and name not in shape_tensors]
    if ragged or not spans:
        return None
    return max(span.min[0] for span in spans), min(span.max[0] for span in spans)
