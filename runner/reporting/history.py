"""The history: one small entry for each run, under a name that says when it started and of which job it is."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from runner.migrate.history import cloud_run_job_of
from runner.records import digest
from runner.reporting.status import HISTORY, RunSummary
from runner.store import Store
from runner.store.base import Entry
from runner.store.documents import load_all

PAGE = 1000
_NAME = re.compile(r"\d+-(?P<run_id>.*?)(\.(?P<key>[0-9a-f]{12}))?\.json")


class Job(NamedTuple):
    """One Cloud Run job may run several selections, and the success of one says nothing of another."""

    # None away from Cloud Run.
    cloud_run_job: str | None
    # None when it is not on record.
    work: str | None

    @property
    def key(self) -> str:
        return digest(self)[:12]

    @property
    def name(self) -> str:
        return self.cloud_run_job or self.work or "unnamed"

    @property
    def detail(self) -> str:
        return "selection not recorded" if self.work is None else self.work if self.cloud_run_job else ""

    @property
    def spellings(self) -> set[str]:
        """What a person may type for it: its name, its whole label, or only its selection."""
        return {self.name, str(self), *([self.work, self.work.partition(", ")[0]] if self.work else [])}

    def __str__(self) -> str:
        return f"{self.name} ({self.detail})" if self.detail else self.name


class HistoryEntry(RunSummary, frozen=True, kw_only=True, omit_defaults=True):
    # What the run was asked to do, in words that are the same each time.
    work: str | None = None
    # With these, a run that has no outcome can be told from one that was killed.
    lease: str | None = None
    task_attempt: int = 0
    # A run may wait long for its lock, so its start does not say which run came last.
    written_at: str | None = None

    @property
    def of_job(self) -> Job:
        return Job(self.job, self.work)


def entry_name(started_at: float, run_id: str, job: Job) -> str:
    # Names count down, so that a listing starts with the newest.
    return f"{HISTORY}{10**13 - int(started_at * 1000):013}-{run_id}.{job.key}.json"


def job_key_in(name: str) -> str:
    """So that a job's runs are found without reading the others."""
    if not (parts := _NAME.fullmatch(name.removeprefix(HISTORY))):
        return ""
    return parts["key"] or Job(cloud_run_job_of(parts["run_id"]), None).key


def listing(store: Store, most: int | None = None) -> Iterator[Entry]:
    """Newest first. Each try of a Cloud Run task has its own entry."""
    return itertools.islice(store.list_own(HISTORY, min(most or PAGE, PAGE)), most)


def read_entries(store: Store, names: Iterable[str]) -> dict[str, HistoryEntry]:
    return load_all(store, names, HistoryEntry)


def latest_runs(store: Store, limit: int) -> list[HistoryEntry]:
    """In a time that does not depend on how many runs there have been."""
    return list(read_entries(store, (entry.name for entry in listing(store, limit))).values())


def names_by_job(entries: Iterable[Entry]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for entry in entries:
        groups.setdefault(job_key_in(entry.name), []).append(entry.name)
    return groups
