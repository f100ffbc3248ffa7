import pytest

from validator.repository.config import parse_config
from validator.repository.config.completion import could_come_from

GIVEN = 'platform: "tensorrt_plan" max_batch_size: 8 input { name: "x" }'
FILLED_IN = """name: "m" platform: "tensorrt_plan" backend: "tensorrt" max_batch_size: 8
default_model_filename: "model.plan" version_policy { latest { num_versions: 1 } }
input { name: "x" data_type: TYPE_FP32 dims: 4 } output { name: "y" data_type: TYPE_FP32 dims: 4 }
instance_group { name: "m" kind: KIND_GPU count: 1 gpus: [0, 1] } dynamic_batching { preferred_batch_size: 8 }
optimization { input_pinned_memory { enable: true } output_pinned_memory { enable: true } }"""


def test_what_triton_fills_in_is_no_difference():
    assert could_come_from(parse_config(FILLED_IN.encode()), parse_config(GIVEN.encode()))


@pytest.mark.parametrize(
    ("usual", "chosen"),
    [
        ("max_batch_size: 8", "max_batch_size: 16"),
        ("model.plan", "other.plan"),
        ("num_versions: 1", "num_versions: 2"),
        ("count: 1", "count: 2"),
        ("[0, 1]", "[1]"),
        ("preferred_batch_size: 8", "preferred_batch_size: 4"),
        ("preferred_batch_size: 8", "max_queue_delay_microseconds: 5"),
        ('name: "x"', 'name: "z"'),
        ("optimization", 'parameters { key: "team" value {} } optimization'),
    ],
)
def test_what_someone_chose_is_one(usual, chosen):
    served = parse_config(FILLED_IN.replace(usual, chosen).encode())
    assert not could_come_from(served, parse_config(GIVEN.encode()))
