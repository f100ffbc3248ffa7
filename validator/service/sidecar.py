"""Put the worker and HTTP together."""

import logging

from validator.buckets.paths import url_of
from validator.catalog.repository import open_repositories
from validator.service.bucket_triton import BucketTriton
from validator.service.evidence import prepare_evidence_folder
from validator.service.http.listener import listening
from validator.service.http.routes import Routes
from validator.service.stopping import Stop
from validator.service.worker import Worker
from validator.settings import Settings
from validator.triton.server import TritonServer

log = logging.getLogger(__name__)

_GATE_TIMEOUT_SECONDS = 5.0
"""Under the 10 s that Argo and Flagger wait by default."""


def serve(settings: Settings, stop: Stop) -> None:
    """Runs until `stop` raises."""
    open_repositories(settings)
    prepare_evidence_folder(settings)
    hasty = settings.model_copy(update={"timeout": min(settings.timeout, _GATE_TIMEOUT_SECONDS)})
    connect = BucketTriton if any(map(url_of, settings.repository)) else TritonServer
    with connect(settings) as server, TritonServer(hasty) as gate_server:
        stop.cancel_calls = server.close
        worker = Worker(settings, server, stop)
        with listening(settings.listen, Routes(worker, gate_server, settings).by_path) as address:
            for problem in worker.controller.startup_problems():
                log.warning("%s", problem)
            mode = "; --dry-run, so nothing is quarantined" if settings.dry_run else ""
            log.info("watching Triton at %s; metrics at http://%s/metrics%s", settings.triton, address, mode)
            worker.run()
