"""The rules of the ONNX Runtime backend, and of the ONNX Runtime 1.19.2 inside it. Ours is newer and takes more."""

from pathlib import Path

from validator.core.tensors import VARIABLE
from validator.demo.load_rules.tensors import (
    KINDS,
    Config,
    Refused,
    Tensor,
    Tensors,
    add_batcher,
    dims_of,
    entry_for,
    has_its_own_shape,
    listed,
    shape_refusal,
    supplied_by_triton,
    whole_shape,
)

_DEFAULT_LIMIT = 4
_NEWEST_IR = 10
_NEWEST_OPSET = 21


def file_name(config: Config) -> str:
    return str(config["default_model_filename"] or "model.onnx")


def leaves_gaps(config: Config) -> bool:
    """With any input and any output listed, nothing at all is filled in."""
    return not ((config["input"] or config["batch_input"]) and config["output"])


def complete(config: Config, tensors: Tensors) -> None:
    if all(tensor.shape[:1] == [VARIABLE] for kind in KINDS for tensor in tensors[kind].values()):
        config["max_batch_size"] = config["max_batch_size"] or _DEFAULT_LIMIT
        if config["max_batch_size"] > 1:
            add_batcher(config)
    elif config["max_batch_size"]:
        raise Refused(
            f"autofill failed for model '{config['name']}': "
            "model does not support batching while non-zero max_batch_size is specified"
        )
    for kind in KINDS:
        config[kind] = config[kind] or [entry_for(config, *named) for named in tensors[kind].items()]


def check_versions(path: Path) -> None:
    import onnx  # It takes 0.2 s, which an engine's load need not pay.

    model = onnx.load(path, format="protobuf", load_external_data=False)
    if model.ir_version > _NEWEST_IR:
        raise Refused(f"Unsupported model IR version: {model.ir_version}, max supported IR version: {_NEWEST_IR}")
    for opset in model.opset_import:
        if opset.domain in ("", "ai.onnx") and opset.version > _NEWEST_OPSET:
            raise Refused(f"Opset {opset.version} is under development; official support is till opset {_NEWEST_OPSET}")


def check(config: Config, tensors: Tensors) -> None:
    unable = f"unable to load model '{config['name']}'"
    expected = {entry["name"] for entry in config["input"] if not entry["optional"]}
    expected |= supplied_by_triton(config) - set(tensors["output"])
    if len(expected) != len(tensors["input"]):
        raise Refused(f"{unable}, configuration expects {len(expected)} inputs, model provides {len(tensors['input'])}")
    for entry in config["input"]:
        if entry["optional"] and config["max_batch_size"]:
            raise Refused(
                f"{unable}, optional input '{entry['name']}' is not supported for models that support batching"
            )
    for kind, entry, tensor in listed(config, tensors):
        where = f"for {kind} '{entry['name']}'"
        if entry["data_type"] in ("TYPE_BF16", "TYPE_INVALID"):
            raise Refused(f"unsupported datatype {entry['data_type']} {where} for model '{config['name']}'")
        if entry["data_type"] != tensor.data_type:
            raise Refused(
                f"{unable}, configuration expects datatype {entry['data_type']} {where}, "
                f"model provides {tensor.data_type}"
            )
        if not _takes_shape(config, kind, entry, tensor):
            raise shape_refusal(config, entry, tensor)


def _takes_shape(config: Config, kind: str, entry: Config, tensor: Tensor) -> bool:
    """The config may fix an input's variable dimension. Every other difference is refused."""
    if has_its_own_shape(config, entry):
        return kind == "output" or tensor.shape == [VARIABLE]
    if not tensor.shape:
        return all(size == 1 for size in dims_of(entry))
    declared = whole_shape(config, entry)
    return len(declared) == len(tensor.shape) and all(
        size == own or (kind == "input" and own == VARIABLE) for size, own in zip(declared, tensor.shape, strict=True)
    )
