"""Text encoders and other networks whose inputs have variable dimensions."""

from tests.support.graphs import integers, scalar, weights
from validator.demo.standin import Fault
from validator.demo.toy_model import compile_graph

CONSTANTS = {"zero": integers(0), "one": integers(1), "two": integers(2), "nothing": scalar(0)}
MASKS = {
    "attention_mask": ("int64[n, length]", "valid = Cast<to=1>(given)"),
    "padding_mask": ("bool[n, length]", "kept = Not(given)\n valid = Cast<to=1>(kept)"),
    "lengths": ("int64[n, 1]", "kept = Less(place, given)\n valid = Cast<to=1>(kept)"),
}
POOLED = "sum = ReduceSum<keepdims=0>(masked, one)\n count = ReduceSum(valid, one)\n y = Div(sum, count)"
PER_TOKEN = "y = Identity(words)"
# As in fused attention. It differs from the reference, and with the batch size.
JUNK_IN_PADDING = """rows = Shape<end=1>(words)
    size = Cast<to=1>(rows)
    junk = Div(size, nothing)
    keep = Cast<to=9>(column)
    y = Where(keep, words, junk)"""
CUT_TO_LONGEST = """counts = ReduceSum<keepdims=0>(valid, one)
    most = ReduceMax(counts)
    end = Cast<to=7>(most)
    y = Slice(words, zero, end, one)"""
ATTENTION = compile_graph(
    """g (float[tokens, 64] x) => (float[tokens, 64] y) { keys = MatMul(x, w)
    across = Transpose(keys)
    scores = MatMul(x, across)
    shares = Softmax(scores)
    y = MatMul(shares, x) }""",
    w=weights(64, 64) / 8,
)
WAVEFORM = compile_graph(
    """g (float[n, samples] x) => (float[n, 4, frames] y) { line = Unsqueeze(x, one)
    y = Conv<strides=[320]>(line, w) }""",
    w=weights(400, 4).reshape(4, 1, 400),
    **CONSTANTS,
)
ZERO_LINES = (Fault("zeros", rows="later", batch_axis=1),)


def encoder(ending, mask="attention_mask", first_row_only=False):
    kind, to_valid = MASKS[mask]
    given = f"Slice({mask}, zero, one, zero)" if first_row_only else f"Identity({mask})"
    shape = "n, 16" if "keepdims=0>(words" in ending or "Div(sum" in ending else "n, tokens, 16"
    return compile_graph(
        f"""g (int64[n, length] input_ids, {kind} {mask}) => (float[{shape}] y) {{
        words = Gather(vocabulary, input_ids)
        ones = Equal(input_ids, input_ids)
        steps = Cast<to=7>(ones)
        place = CumSum<exclusive=1>(steps, one)
        given = {given}
        {to_valid}
        column = Unsqueeze(valid, two)
        masked = Mul(words, column)
        {ending} }}""",
        vocabulary=weights(64, 16),
        **CONSTANTS,
    )


def text_lines(width):
    """A text recogniser, which answers [time, batch, classes]."""
    return compile_graph(
        f"""g (float[n, 1, 32, {width}] x) => (float[{16 if width == 64 else "time"}, n, 37] y) {{
        strips = AveragePool<kernel_shape=[1, 4], strides=[1, 4]>(x)
        flat = Squeeze(strips, one)
        columns = Transpose<perm=[2, 0, 1]>(flat)
        y = MatMul(columns, w) }}""",
        w=weights(32, 37),
        **CONSTANTS,
    )
