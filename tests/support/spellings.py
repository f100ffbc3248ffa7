"""Seeded random configs, written in every way that protobuf text allows."""

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

COMMENTS = ["# plain", "# max_batch_size: 99", '# "quote } ] {', "#", "# caf\udce9, as Latin-1", "# 模型"]


def random_config(rng):
    limit = rng.choice([2, 8, 16, 256])

    def sizes():
        return sorted(rng.sample(range(1, limit + 1), rng.randint(0, min(limit, 4))))

    batcher = rng.choice(["dynamic_batching { %s }", "sequence_batching { oldest { %s } }"])
    graphs = " ".join(f"graph_spec {{ batch_size: {size} }}" for size in sizes())
    parts = [
        batcher % f"preferred_batch_size: {sizes()} max_queue_delay_microseconds: 100",
        "response_cache { enable: true }",
        " ".join(f'model_warmup {{ name: "w{size}" batch_size: {size} }}' for size in sizes()),
        f"optimization {{ cuda {{ graphs: true {graphs} }} }}",
        'parameters { key: "max_batch_size" value { string_value: "max_batch_size: 8 # } \\" \'" } }',
        'instance_group { count: 2 profile: "0" }',
        'default_model_filename: "engine.plan" cc_model_filenames { key: "9.0" value: "h100.plan" }',
    ]
    text = f'platform: "tensorrt_plan" max_batch_size: {limit} input {{ name: "x" dims: [-1, 8] }} '
    return text_format.Parse(text + " ".join(p for p in parts if rng.random() < 0.7), model_config_pb2.ModelConfig())


def spell(rng, config):
    line_end = rng.choice(["\n", "\r\n"])

    def gap():
        return rng.choice([" ", " ", "\t", line_end, line_end + "  ", f" {rng.choice(COMMENTS)}{line_end}"])

    def maybe_gap():
        return rng.choice(["", "", gap()])

    def scalar(field, value):
        if isinstance(value, bool):
            return rng.choice(["true", "True", "t", "1"])
        if isinstance(value, int):
            return rng.choice([str(value), hex(value), f"0{value:o}"]) if value > 0 else str(value)
        cut, quote = rng.randint(0, len(value)), rng.choice("'\"")
        pieces = rng.choice([[value], [value[:cut], value[cut:]]])
        return maybe_gap().join(quote + piece.replace(quote, "\\" + quote) + quote for piece in pieces)

    def value_of(field, value):
        if not field.message_type:
            return scalar(field, value)
        opener, closer = rng.choice(["{}", "<>"])
        return opener + maybe_gap() + fields_of(value) + closer

    def fields_of(message):
        written = []
        for field, value in rng.sample(message.ListFields(), len(message.ListFields())):
            if field.message_type and field.message_type.GetOptions().map_entry:
                value = [value.GetEntryClass()(key=key, value=value[key]) for key in value]
            values = [value_of(field, each) for each in (value if field.is_repeated else [value])]
            while values:
                count = rng.randint(0, len(values)) if field.is_repeated else 0
                text = f"[{maybe_gap()}{f'{maybe_gap()},{maybe_gap()}'.join(values[:count])}]" if count else values[0]
                colon = rng.choice([":", " "]) if field.message_type else ":"
                written.append(field.name + maybe_gap() + colon + maybe_gap() + text + rng.choice(["", ",", ";"]))
                values = values[max(count, 1) :]
        return "".join(text + gap() for text in written)

    text = fields_of(config)
    return rng.choice([text, text.rstrip()]).encode(errors="surrogateescape")
