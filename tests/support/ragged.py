"""A model with ragged batching. Clients send `x` as [rows, length], and the graph gets all rows end to end."""

from validator.demo.standin import StandIn
from validator.demo.toy_model import compile_graph, write_model

RAGGED = compile_graph("""
ragged (float[total] x, int32[rows, 1] lengths) => (float[rows, 4] y, float[total] tokens)
<int64 zero = {0}, int64 one = {1}, int64[1] second = {1}, float[1, 4] weights = {0.5, -1.0, 1.5, 2.0},
 float[1, 4] phases = {0.1, 0.7, 1.3, 2.9}>
{
    counts = Cast<to=7>(lengths)
    ends = CumSum(counts, zero)
    starts = Sub(ends, counts)
    total = Size(x)
    places = Range(zero, total, one)
    has_begun = GreaterOrEqual(places, starts)
    goes_on = Less(places, ends)
    is_inside = And(has_begun, goes_on)
    inside = Cast<to=1>(is_inside)
    column = Unsqueeze(x, second)
    scaled = Mul(column, weights)
    shifted = Add(scaled, phases)
    features = Sin(shifted)
    sums = MatMul(inside, features)
    divisors = Cast<to=1>(lengths)
    y = Div(sums, divisors)
    tokens = Tanh(x)
}""")
"""`y` is the mean of a row's features, so it needs the row's bounds. `tokens` is scattered back to the requests."""


def ragged_config(limit=8, extra="dynamic_batching {}", platform="tensorrt_plan"):
    return f"""
platform: "{platform}"
max_batch_size: {limit}
input {{ name: "x" data_type: TYPE_FP32 dims: [-1] allow_ragged_batch: true }}
output {{ name: "y" data_type: TYPE_FP32 dims: [4] }}
output {{ name: "tokens" data_type: TYPE_FP32 dims: [-1] }}
batch_input {{ kind: BATCH_ITEM_SHAPE target_name: "lengths" data_type: TYPE_INT32 source_input: "x" }}
batch_output {{ kind: BATCH_SCATTER_WITH_INPUT_SHAPE target_name: "tokens" source_input: "x" }}
instance_group {{ kind: KIND_CPU count: 1 }}
{extra}
"""


def write_ragged(repository, name, *faults, reference=True, **config):
    """With `Fault(only_unequal=True)` it is wrong only when requests of unequal lengths merge."""
    standin = StandIn(RAGGED, faults, seconds=0.005)
    return write_model(repository, name, standin, ragged_config(**config), 1, reference)
