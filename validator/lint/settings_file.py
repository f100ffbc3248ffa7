"""Rules for what the settings name. Only warnings, since a settings file may be written for another machine."""

from collections.abc import Collection, Iterator
from pathlib import Path

from validator.core.paths import shown
from validator.core.settings import ModelSettings, Settings
from validator.core.settings.schema import Credentials, unknown_model_warnings
from validator.lint.findings import Caution, Finding
from validator.lint.layout import Repository, is_lfs_pointer


def check_names(repository: Repository, settings: Settings) -> list[Finding]:
    return [Finding.of("", Caution.UNKNOWN_MODEL, text) for text in unknown_model_warnings(settings, repository.models)]


def check_named_files(repository: Repository, settings: Settings, only: Collection[str] | None) -> Iterator[Finding]:
    for complaint in _of_section(settings.defaults, repository, for_plans=True):
        yield Finding.of("", Caution.SETTINGS_FILE, f"under `defaults`, {complaint}")
    for name, own in settings.models.items():
        if only is None or name in only:
            model = repository.models.get(name)
            is_plan = model is not None and (repository.rejoined(model) or model).config.backend == "tensorrt"
            yield from (Finding.of(name, Caution.SETTINGS_FILE, text) for text in _of_section(own, repository, is_plan))
    if only is None:
        yield from (Finding.of("", Caution.SETTINGS_FILE, text) for text in _of_credentials(settings, ""))


def _of_credentials(credentials: Credentials, prefix: str) -> Iterator[str]:
    files = {key: getattr(credentials, key) for key in ("tls_ca", "tls_certificate", "tls_key")}
    files |= {f"headers.{key}": secret.file for key, secret in credentials.headers.items()}
    for key, path in files.items():
        if path and (flaw := _flaw(path)):
            # Not the path: the secret itself may have been put in its place.
            yield f"the file of `{prefix}{key}` {flaw}"


def _of_section(section: ModelSettings, repository: Repository, for_plans: bool) -> Iterator[str]:
    """A plan's ONNX reference has a rule of its own."""
    reference = section.reference
    files = [("samples", path) for path in section.samples]
    files += [("reference", reference.path)] if reference and reference.path and not for_plans else []
    for key, path in files:
        if flaw := _flaw(path):
            yield f"`{key}` names {shown(path)}, which {flaw}"
    if reference:
        yield from _of_credentials(reference, "reference.")
    if reference and reference.model and not reference.triton and reference.model not in repository.models:
        yield f"`reference` names the model {reference.model!r}, which is not in this repository"


def _flaw(path: Path) -> str | None:
    try:
        if not (any(path.iterdir()) if path.is_dir() else path.stat().st_size):
            return "is empty"
        return "is a Git LFS pointer; run `git lfs pull`" if is_lfs_pointer(path) else None
    except FileNotFoundError:
        return "does not exist; correct the path"
    except (OSError, ValueError):
        return "cannot be read"
