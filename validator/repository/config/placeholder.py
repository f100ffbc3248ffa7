"""The models that we add to a Triton, and the ensemble that holds the place of one while it comes or goes.

A first load and an unload turn Triton's readiness off while they last, and a reload does not. An ensemble loads and
unloads at once. So an engine of ours begins and ends as a reload of an ensemble that nobody calls.
"""

from validator.repository.config.reading import ModelConfig, parse_config
from validator.repository.config.splitting import own_name

COPY_PREFIX = "triton-validator-copy-"


def is_ours(name: str) -> bool:
    """A private copy, or the engine behind a splitter."""
    return name.startswith(COPY_PREFIX) or own_name(name) != name


def placeholder(member: ModelConfig) -> ModelConfig:
    """An ensemble needs a step, so this one passes its tensors through a model that is served."""
    config = parse_config(b'platform: "ensemble" version_policy { all {} }')
    config.max_batch_size = min(1, member.max_batch_size)
    step = config.ensemble_scheduling.step.add(model_name=member.name, model_version=-1)
    for side in ("input", "output"):
        for tensor in getattr(member, side):
            name = getattr(step, f"{side}_map")[tensor.name] = f"{side}_{tensor.name}"
            getattr(config, side).add(name=name, data_type=tensor.data_type, dims=tensor.dims)
    return config
