"""Where a model is, as the state names it."""

import os
from dataclasses import replace
from pathlib import Path

from validator.core.settings import Settings
from validator.repository.files import model_folder
from validator.state.record import Key


def key_for(settings: Settings, model: str, known: Key | None = None) -> Key:
    """A key remembers where it was made, so a release needs no flags to find its files."""
    roots: dict[Path, Path] = {}
    for root in (*settings.repository, *map(Path, known.repositories if known else ())):
        if roots.get(root.resolve(), root.resolve()) == root.resolve():  # A link wins, since it may be repointed.
            roots[root.resolve()] = Path(os.path.abspath(root))  # noqa: PTH100
    if known is None:
        folder = model_folder(list(roots.values()), model)
        known = Key(model, str(folder.parent) if folder else "", settings.triton)
    return replace(
        known,
        repository=known.repository and str(roots.get(Path(known.repository).resolve(), known.repository)),
        repositories=tuple(map(str, roots.values())),
        config_name=settings.model_config_name or known.config_name,
    )
