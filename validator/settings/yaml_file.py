"""Read the settings file."""

from pathlib import Path
from typing import Any

import yaml

from validator.errors import UsageError

MAX_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 200_000


class _Loader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """PyYAML keeps the last of two equal keys, and reads a model named `no` or `007` as something else.

        Here a mapping is still as written. Later it also holds the keys that were merged into it.
        """
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"`{key.value}` is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
                key.tag = "tag:yaml.org,2002:str"
        return node


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise UsageError(f"{path} is over {MAX_BYTES // 2**20} MiB, too large for a settings file; check the path")
        document = yaml.load(content, _Loader)
    except OSError as error:
        raise UsageError(f"cannot read the settings file {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        hint = "; YAML takes spaces, not tabs" if "'\\t'" in str(error.problem) else ""
        hint += "; the file has no-break spaces, so retype them" if "\N{NO-BREAK SPACE}".encode() in content else ""
        raise UsageError(f"{path}, line {line}: {error.problem}{hint}") from None
    except yaml.YAMLError:
        raise UsageError(f"{path} is not text; save it as UTF-8") from None
    except (RecursionError, ValueError) as error:
        raise UsageError(f"{path} holds a value that cannot be read: {error}") from None
    if not isinstance(document, dict | None):
        raise UsageError(f"{path} must hold `key: value` pairs, such as `triton: localhost:8001`")
    settings: dict[str, Any] = _without_empty_keys(document or {}, path, 0, [MAX_VALUES])
    return settings


def _without_empty_keys(value: Any, path: Path, depth: int, allowance: list[int]) -> Any:
    """A key with nothing under it, as after commenting lines out, counts as absent. Aliases count in full."""
    allowance[0] -= 1
    if depth > MAX_DEPTH or allowance[0] < 0:
        raise UsageError(f"{path} is nested over {MAX_DEPTH} deep or has over {MAX_VALUES} values; check its aliases")
    if isinstance(value, dict):
        return {k: _without_empty_keys(v, path, depth + 1, allowance) for k, v in value.items() if v is not None}
    if isinstance(value, list):
        return [_without_empty_keys(item, path, depth + 1, allowance) for item in value]
    return value
