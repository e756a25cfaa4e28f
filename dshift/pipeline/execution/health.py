"""Watching a cluster's workers, so that a job never waits in silence."""

import logging
import time
from typing import Any

from distributed import Client

from dshift.errors import ClusterError

log = logging.getLogger("dshift")

LOOK_SECONDS = 2.0
PAUSE_SECONDS = 60  # with no task able to run, before the job gives up
MORE_MEMORY = "Give each worker more memory with --memory-limit, or fewer threads."


class Watch:
    def __init__(self, client: Client, patience: float) -> None:
        self._client, self._patience = client, patience
        self._looked = self._moved = time.monotonic()
        self._reported = set(self._lost())  # before this job
        self._paused = set[str]()
        self._waiting = False

    def task_ended(self) -> None:
        self._moved, self._waiting = time.monotonic(), False

    def look(self) -> None:
        """Report what is new, and raise if nothing can run. It is cheap to call often."""
        if (now := time.monotonic()) - self._looked < LOOK_SECONDS:
            return
        self._looked = now
        self.report_losses()
        workers = self._client.scheduler_info(n_workers=-1)["workers"]
        paused = {name for name, worker in workers.items() if worker["status"] == "paused"}
        for name in sorted(paused - self._paused):
            log.warning("Dask has paused the worker %s, whose memory is nearly full. %s", name, MORE_MEMORY)
        self._paused |= paused
        if workers and (not paused or any(_busy(workers[name]) for name in workers.keys() - paused)):
            self._moved = now
        stalled = now - self._moved
        if paused and stalled > min(PAUSE_SECONDS, self._patience):
            raise ClusterError(
                f"No task has run for {stalled:.0f} s, since Dask has paused {len(paused)} of {len(workers)} workers. "
                f"{MORE_MEMORY} Then rerun to resume."
            )
        if stalled > self._patience:
            raise ClusterError(f"The cluster has had no worker for {stalled:.0f} s. Rerun to resume.")
        if not workers and not self._waiting:
            self._waiting = True
            log.info("The cluster has no worker. Waiting up to %g s for one", self._patience)

    def report_losses(self) -> None:
        for when, worker in sorted(set(self._lost()) - self._reported):
            self._reported.add((when, worker))
            log.warning("The worker %s died or was restarted, most likely for memory. %s", worker, MORE_MEMORY)

    def _lost(self) -> list[tuple[float, str]]:
        return [
            (when, event["worker"])
            for when, event in self._client.get_events("all")
            if isinstance(event, dict) and event.get("action") == "remove-worker" and not event.get("expected")
        ]


def _busy(worker: dict[str, Any]) -> bool:
    return bool(worker["metrics"].get("task_counts", {}).get("executing"))
