"""Keeps BigQuery jobs from outliving their build: a lease names them, and whoever can, cancels them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from runner.clock import Clock
from runner.coordination.lease import Lease
from runner.logs import Log
from runner.phrases import count
from runner.protocol import BigQueryTarget
from runner.records import digest
from runner.warehouse.base import Invocation, Jobs


@dataclass
class WarehouseJobs:
    _lease: Lease
    _connect: Callable[[BigQueryTarget, Clock], Jobs]
    _clock: Clock
    _log: Log
    _target: BigQueryTarget = field(default_factory=BigQueryTarget)
    _own: Invocation | None = None

    @cached_property
    def _warehouse(self) -> Jobs:
        return self._connect(self._target, self._clock)

    def take_over(self, target: BigQueryTarget | None, invocation_id: str) -> None:
        """End what the lease's last holder left running. Our own jobs go on record with the lease's next write."""
        self._target = target or {}
        # Missing credentials end the run here, with a better message than dbt's.
        account = self._warehouse.account if target else None
        self.cancel_orphans(self._lease)
        if target:
            project, now = target["project"], self._clock.wall()
            own = Invocation(id=invocation_id, project=project, location=target["location"], account=account, since=now)
            is_secret = self._log.mask([project, account]) != [project, account]
            hidden = own | {"project": None, "account": None, "account_digest": digest(account)}
            self._lease.note_later(jobs=[hidden if is_secret else own])
            self._own = own

    def cancel_orphans(self, lease: Lease, spared: Sequence[Invocation] = ()) -> None:
        """For a lease that has just been taken over. The claims of its last holder end with that holder's jobs."""
        # Their run is over, so it started no job later than this.
        now = self._clock.wall()
        own_id = self._own and self._own["id"]
        orphans = [job | {"until": job.get("until", now)} for job in lease.holder.jobs if job["id"] != own_id]
        lease.note_later(jobs=[*orphans, *spared])
        for orphan in orphans:
            placed = orphan | {"project": orphan["project"] or self._target.get("project")}
            if "account_digest" in orphan and orphan["account_digest"] == digest(self._warehouse.account):
                placed["account"] = self._warehouse.account
            if cancelled := self._warehouse.cancel_orphans(placed, lambda doubt: self._log.warning("cancel", doubt)):
                self._log.warning("cancel", f"Cancelled {count(cancelled, 'BigQuery job')} of an earlier run.")
        lease.note_later(jobs=list(spared), turn=None, claims=None)

    def cancel(self) -> None:
        if self._own and (cancelled := self._warehouse.cancel_jobs(self._own)):
            self._log.info("cancel", f"Cancelled {count(cancelled, 'BigQuery job')}.")

    def all_ended(self) -> None:
        if self._own:
            self._lease.note_later(jobs=[])
