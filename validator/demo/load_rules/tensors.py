"""A config's tensors beside a model's own. The config is the JSON that Triton hands to a backend."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from validator.core.tensors import VARIABLE

Config = dict[str, Any]
KINDS = ("input", "output")


class Refused(Exception):
    """The load fails with this message."""


class Tensor(NamedTuple):
    data_type: str
    shape: list[int]
    """Whole, so with any batch axis. Empty for a scalar or an unknown rank."""


Tensors = Mapping[str, Mapping[str, Tensor]]
"""By kind, then by name."""

_TYPES = {"float": "FP32", "float16": "FP16", "double": "FP64", "bfloat16": "BF16"}


def session_tensors(session: Any) -> Tensors:
    """As ONNX Runtime reports them, which is after it has inferred the outputs' shapes."""

    def tensor(value: Any) -> Tensor:
        element = value.type.removeprefix("tensor(").removesuffix(")")
        shape = [size if isinstance(size, int) else VARIABLE for size in value.shape]
        return Tensor(f"TYPE_{_TYPES.get(element, element.upper())}", shape)

    sides = zip(KINDS, (session.get_inputs(), session.get_outputs()), strict=True)
    return {kind: {value.name: tensor(value) for value in values} for kind, values in sides}


def listed(config: Config, tensors: Tensors) -> Iterator[tuple[str, Config, Tensor]]:
    """Each entry of the config, with its kind and the model's tensor of that name."""
    for kind in KINDS:
        for entry in config[kind]:
            if entry["name"] not in tensors[kind]:
                allowed = ", ".join(sorted(tensors[kind]))
                raise Refused(f"unexpected inference {kind} '{entry['name']}', allowed {kind}s are: {allowed}")
            yield kind, entry, tensors[kind][entry["name"]]


def supplied_by_triton(config: Config) -> set[str]:
    """Tensors that the batchers feed or keep, which `input` and `output` need not list."""
    sequences = config.get("sequence_batching", {})
    return {
        *(name for entry in config["batch_input"] for name in entry["target_name"]),
        *(entry["name"] for entry in sequences.get("control_input", ())),
        *(state[f"{kind}_name"] for state in sequences.get("state", ()) for kind in KINDS),
    }


def dims_of(entry: Config) -> list[int]:
    return list(entry["reshape"]["shape"] if "reshape" in entry else entry["dims"])


def whole_shape(config: Config, entry: Config) -> list[int]:
    return [VARIABLE] * (config["max_batch_size"] > 0) + dims_of(entry)


def has_its_own_shape(config: Config, entry: Config) -> bool:
    """Ragged inputs, batch outputs and shape tensors reach the model in another shape than the config's."""
    scattered = any(entry["name"] in output["target_name"] for output in config["batch_output"])
    return scattered or bool(entry.get("allow_ragged_batch") or entry.get("is_shape_tensor"))


def shape_refusal(config: Config, entry: Config, tensor: Tensor) -> Refused:
    def described(shape: list[int]) -> str:
        return f"{len(shape)} dimensions (shape [{','.join(map(str, shape))}])"

    return Refused(
        f"model '{config['name']}', tensor '{entry['name']}': the model expects {described(tensor.shape)} "
        f"but the model configuration specifies {described(whole_shape(config, entry))}"
    )


def entry_for(config: Config, name: str, tensor: Tensor) -> Config:
    batches = config["max_batch_size"] > 0
    dims = tensor.shape[batches:]
    # `dims` may not be empty, so a row that is one number needs a reshape.
    reshape: Config = {"reshape": {"shape": []}} if batches and not dims else {}
    return {"name": name, "data_type": tensor.data_type, "dims": dims or [1], **reshape}


def add_batcher(config: Config) -> None:
    if "sequence_batching" not in config:
        config.setdefault("dynamic_batching", {})
