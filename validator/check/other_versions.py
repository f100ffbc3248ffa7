"""Another served version of a model may show which side of an unproven batch fault is wrong."""

from contextlib import suppress
from dataclasses import replace

from validator.check.arithmetic.distance import row_error
from validator.core.errors import InferenceError, TritonError
from validator.core.results import Evidence, ModelResult, Verdict
from validator.core.tensors import Array, Tensors, one_row
from validator.triton.server import TritonServer
from validator.triton.wire import decode, encode

_ALIKE = 0.03
"""As near as rounding leaves two sound engines of one network. A retrained one is near to neither side."""


def settled_by_other_versions(server: TritonServer, served_as: str, result: ModelResult) -> ModelResult:
    if not (result.unproven and (evidence := result.evidence) and evidence.has_batch_axis):
        return result
    row = evidence.row
    one = one_row(evidence.inputs, row)
    for version in (version for version in server.versions(served_as) if version != result.version):
        with suppress(TritonError, InferenceError, KeyError):
            alone = _answer(server, served_as, version, one, evidence)[0]
            if _is_alike(alone, evidence.outputs[evidence.output][row]):
                summary = f"Wrong alone: only its batches agree with version {version}. A cap would make that worse."
                wrong = replace(result, verdict=Verdict.WRONG, summary=summary, provisional=False, unproven=False)
                checks = tuple(replace(each, safe_batch_size=None) for each in result.checks)
                return replace(wrong, safe_batch_size=None, sizes_wrong=(1,), checks=checks)
            # Unless it has the same fault.
            if _is_alike(alone, evidence.expected[evidence.output][row]) and _is_alike(
                alone, _answer(server, served_as, version, evidence.inputs, evidence)[row]
            ):
                return replace(result, unproven=False)
    return result


def _answer(server: TritonServer, name: str, version: str, inputs: Tensors, evidence: Evidence) -> Array:
    return decode(server.infer(encode(name, version, inputs)))[evidence.output]


def _is_alike(one: Array, other: Array) -> bool:
    error = row_error(other, one)
    return error.whole <= _ALIKE and error.part <= 4 * _ALIKE
