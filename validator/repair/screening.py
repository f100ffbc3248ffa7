"""Judge a variant where the unchanged engine failed. Most variants fail there too, and each size costs time."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from validator.check.engine import check_engine
from validator.check.options import CheckOptions
from validator.core.errors import InferenceError
from validator.core.results import Evidence, ModelResult
from validator.core.tensors import Shape, Signature, Tensors
from validator.repair.problem import Problem
from validator.runners.base import Reference, Reply, Runner
from validator.runners.tensorrt import out_of_range


@dataclass(frozen=True)
class Failure:
    size: int
    row_shapes: Mapping[str, Shape]
    on_samples: bool = False

    @classmethod
    def shown_by(cls, evidence: Evidence) -> Failure:
        shapes = {name: values.shape[1:] for name, values in evidence.inputs.items()}
        return cls(evidence.size, shapes, bool(evidence.failing_sample))


@dataclass(frozen=True)
class _AloneOrAt:
    """Refuses the sizes between, as an engine does that has no profile for them."""

    size: int
    engine: Runner

    def infer(self, inputs: Tensors) -> Reply:
        name, values = next(iter(inputs.items()))
        if 1 < len(values) < self.size:
            raise InferenceError(out_of_range(name, 0, len(values), 1, 1))
        return self.engine.infer(inputs)


def screen(
    failure: Failure, problem: Problem, signature: Signature, engine: Runner, reference: Reference
) -> ModelResult:
    """The usual probes and limits, so what it calls faulty is so. Its other verdicts say nothing."""
    served, settings = problem.served, problem.settings
    shapes = {name: (shape,) for name, shape in failure.row_shapes.items()}
    given = {"generated_inputs": False} if failure.on_samples else {"shapes": shapes, "samples": ()}
    own = settings.models[served.name].model_copy(update=given)
    settings = settings.model_copy(update={"models": {served.name: own}})
    signature, runner = replace(signature, max_batch_size=failure.size), _AloneOrAt(failure.size, engine)
    options = CheckOptions(counts_predictions=False, only_given=True)
    return check_engine(served.name, served.version, signature, runner, reference, settings, options)
