"""Put the worker and HTTP together."""

import logging
from contextlib import suppress

from validator.core.errors import StateBusy, ValidatorError
from validator.core.files import require_outside
from validator.core.paths import is_writable, shown, url_of
from validator.core.settings import Settings
from validator.quarantine.effects.container import require_container
from validator.quarantine.reconcile import changing
from validator.repository.baselines import recorded_models
from validator.repository.files import open_repositories
from validator.serve.http.listener import listening
from validator.serve.http.routes import Routes
from validator.serve.model_check import prepare_evidence_folder
from validator.serve.stopping import Stop
from validator.serve.worker import Worker
from validator.state.store import Store
from validator.triton.buckets import BucketTriton
from validator.triton.server import TritonServer

log = logging.getLogger(__name__)

_GATE_TIMEOUT_SECONDS = 5.0
"""Under the 10 s that Argo and Flagger wait by default."""


def serve(settings: Settings, stop: Stop) -> None:
    """Runs until `stop` raises."""
    open_repositories(settings)
    prepare_evidence_folder(settings)
    if settings.baseline:
        recorded_models(settings.baseline)
    hasty = settings.model_copy(update={"timeout": min(settings.timeout, _GATE_TIMEOUT_SECONDS)})
    connect = BucketTriton if any(map(url_of, settings.repository)) else TritonServer
    with connect(settings) as server, TritonServer(hasty) as gate_server:
        stop.cancel_calls = server.close
        worker = Worker(settings, server, stop)
        with listening(settings.listen, Routes(worker, gate_server, settings).by_path) as address:
            for problem in startup_problems(settings):
                log.warning("%s", problem)
            mode = "; --dry-run, so nothing is quarantined" if settings.dry_run else ""
            log.info("watching Triton at %s; metrics at http://%s/metrics%s", settings.triton, address, mode)
            worker.run()


def startup_problems(settings: Settings) -> list[str]:
    """What will keep a quarantine from being made."""
    require_outside("--state-dir", settings.state_dir, settings.repository)
    problems = []
    try:
        with suppress(StateBusy), changing(Store(settings.state_dir), wait=0, dry_run=settings.dry_run):
            pass
        if settings.restart_container and not settings.dry_run:
            require_container(settings)
    except ValidatorError as error:
        problems.append(str(error))
    unwritable = [shown(root) for root in settings.repository if not is_writable(root)]
    if not settings.dry_run and settings.edit_files and (unwritable or not settings.repository):
        why = f"{unwritable[0]} is read-only" if unwritable else "no --repository is given"
        problems.append(f"{why}, so a model can be capped only if Triton runs in explicit mode")
    return problems
