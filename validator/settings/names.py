"""Names under `models` that no model has."""

import difflib
from collections.abc import Iterable

from validator.settings.schema import Settings


def unknown_model_warnings(settings: Settings, existing: Iterable[str]) -> list[str]:
    """`existing` is every known model, selected or not. Only warnings, since one file may serve several servers."""
    names = set(existing)
    by_lower_case = {name.lower(): name for name in sorted(names)}
    warnings = []
    for name in settings.models:
        if name not in names:
            nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0)
            hint = f"; the nearest model is `{by_lower_case[nearest[0]]}`" if nearest else ""
            warnings.append(f"the settings under `models: {name}` are not used, since no model has that name{hint}")
    return warnings
