"""Another ensemble as a pipeline's reference. It mostly shares steps with the pipeline, and so has its clients."""

from dataclasses import dataclass
from functools import partial

from validator.errors import ReferenceUnusable, TritonUnreachable
from validator.results import ReferenceInfo
from validator.runners.base import Reference, Reply
from validator.runners.pipeline import PipelineRunner
from validator.runners.shadow import ShadowReference
from validator.tensors import Signature, Tensors
from validator.triton.server import TritonServer


@dataclass(frozen=True)
class _PipelineReference:
    info: ReferenceInfo
    signature: Signature
    shadow: ShadowReference
    runner: PipelineRunner

    def infer(self, inputs: Tensors) -> Reply:
        shadow, infer = self.shadow, partial(self.runner.infer_on, self.shadow.model)
        try:
            return shadow.retry_until_as_sent(infer, inputs) if shadow.must_run_as_sent else infer(inputs)
        except TritonUnreachable as error:
            raise ReferenceUnusable(str(error)) from None


def beside_pipeline(reference: Reference | None, server: TritonServer, runner: PipelineRunner) -> Reference | None:
    if isinstance(reference, ShadowReference) and reference.server is server and reference.model.members:
        for name in (engine.name for engine in reference.model.engines if engine in runner.model.engines):
            runner.uncompared[f"{name} against a reference"] = "the reference holds that engine too"
        return _PipelineReference(reference.info, reference.signature, reference, runner)
    return reference
