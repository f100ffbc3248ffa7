"""Lower a config's limit, along with all that depends on it."""

import copy
from collections.abc import Callable
from typing import Any

from validator.repository.config import ModelConfig


def with_limit(config: ModelConfig, limit: int) -> ModelConfig:
    """Also lowers everything that Triton would refuse above the limit."""
    config = copy.deepcopy(config)
    config.max_batch_size = limit
    for batcher in (config.dynamic_batching, config.sequence_batching.oldest):
        drop_where(batcher.preferred_batch_size, lambda size: size > limit)
    for sample in config.model_warmup:
        sample.batch_size = min(sample.batch_size, limit)
    cuda = config.optimization.cuda
    if cuda.graphs:
        drop_where(cuda.graph_spec, lambda spec: max(spec.batch_size, spec.graph_lower_bound.batch_size) > limit)
    return config


def without_cache(config: ModelConfig) -> ModelConfig:
    """Cached answers outlive a reload, so the wrong ones would still be served."""
    config = copy.deepcopy(config)
    if config.response_cache.enable:
        config.response_cache.enable = False
    return config


def drop_where(elements: Any, unwanted: Callable[[Any], bool]) -> None:
    """Touches nothing if there is nothing to drop: any write would create the message that holds the list."""
    for index in reversed(range(len(elements))):
        if unwanted(elements[index]):
            del elements[index]
