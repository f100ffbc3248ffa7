"""What a config asks of an engine. All versions share one config, and Triton loads none that does not fit it."""

import hashlib

from validator.repository.config.limits import with_limit
from validator.repository.config.reading import ModelConfig


def demands_of(served: ModelConfig) -> str:
    """A digest, which is the same at any batch limit."""
    config = with_limit(served, min(1, served.max_batch_size))
    part = type(served)(
        max_batch_size=config.max_batch_size,
        backend=config.backend,
        default_model_filename=config.default_model_filename,
        cc_model_filenames=config.cc_model_filenames,
        input=sorted(config.input, key=lambda tensor: tensor.name),
        output=sorted(config.output, key=lambda tensor: tensor.name),
        batch_input=config.batch_input,
        batch_output=config.batch_output,
        model_warmup=config.model_warmup,
    )
    part.instance_group.add(profile=sorted({profile for group in config.instance_group for profile in group.profile}))
    part.sequence_batching.state.extend(config.sequence_batching.state)
    part.sequence_batching.control_input.extend(config.sequence_batching.control_input)
    part.optimization.cuda.graph_spec.extend(config.optimization.cuda.graph_spec)
    return hashlib.sha256(part.SerializeToString(deterministic=True)).hexdigest()[:16]
