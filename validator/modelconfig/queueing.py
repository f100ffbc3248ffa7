"""How a model's batcher queues requests."""

from dataclasses import dataclass

from tritonclient.grpc import model_config_pb2

from validator.modelconfig import ModelConfig

_BATCHES_IN_A_ROOMY_QUEUE = 3
"""A probe between its fences holds the engine for two full batches and a bit."""


@dataclass(frozen=True)
class QueuePolicy:
    """The strictest over all priority levels, since we cannot tell which of them clients use. 0 stands for none."""

    merges: bool
    delay: float
    timeout: float
    size: int
    is_tight: bool
    """Requests that arrive during one of our probes could fill the queue."""
    low_priority: int
    """The last level, if that is below the default."""


def queue_policy(config: ModelConfig) -> QueuePolicy:
    batcher = config.dynamic_batching
    policies = [batcher.default_queue_policy, *batcher.priority_queue_policy.values()]
    rejecting = (each for each in policies if each.timeout_action == model_config_pb2.ModelQueuePolicy.REJECT)
    size = min(filter(None, (each.max_queue_size for each in policies)), default=0)
    return QueuePolicy(
        merges=config.max_batch_size > 1 and config.HasField("dynamic_batching"),
        delay=batcher.max_queue_delay_microseconds / 1e6,
        timeout=min(filter(None, (each.default_timeout_microseconds for each in rejecting)), default=0) / 1e6,
        size=size,
        is_tight=0 < size < _BATCHES_IN_A_ROOMY_QUEUE * config.max_batch_size,
        low_priority=batcher.priority_levels if batcher.priority_levels > batcher.default_priority_level else 0,
    )
