"""Brings the overview up to date from the history, which has what a killed or unlucky run could not add."""

import itertools
from dataclasses import dataclass, replace
from random import Random

from runner.coordination.liveness import LONGEST_RUN, is_going
from runner.logs.masking import Mask
from runner.reporting import history
from runner.reporting.history import HistoryEntry
from runner.reporting.overview.document import DOCUMENT, KILLED, PAGE, RUNS_KEPT, UNKNOWN, Overview, seconds_of
from runner.reporting.pages import render_overview
from runner.reporting.record import RunRecord
from runner.reporting.status import STATUS, RunStatus, run_file
from runner.store import Store
from runner.store.base import ABSENT, Conflict, Entry, Unavailable
from runner.store.documents import load, save

MOST_LISTED, MOST_READ, MOST_TRIES = 20_000, 32, 6
# No try begins later than this. The next run adds what this one could not.
_SECONDS = 10
_CALL_SECONDS = 5
_LATEST_LISTED = 200
# Of each job's runs, a rebuild takes tables from this many, and from the last success. A status may be large.
_RUNS_WITH_TABLES = 3


def keep_overview(store: Store, record: RunRecord, mask: Mask) -> None:
    """Adds a run that has ended to the overview in the store, and writes the page again."""
    store = replace(store, patience=0, timeout=_CALL_SECONDS)
    clock, name, entry = store.clock, record.history_name, record.history_entry()
    deadline, chance = clock.now() + _SECONDS, Random(name)

    def add_run() -> None:
        overview, generation = Reader(store, mask, MOST_LISTED, MOST_READ).read(own_entry=name)
        # In a crowd, whoever wins has read the others from the history.
        if overview.seen.get(name) != "":
            status = record.status()
            overview.add_run(name, entry, entry.outcome)
            overview.add_tables(entry, status.target, mask.keys(status.nodes))
            overview.forget_the_old()
            overview.seen[name], overview.edition = "", record.execution.token
            save(store, DOCUMENT, overview, generation)

    def write_page() -> None:
        # The page is read first, so that it is never replaced by one of an older document.
        stored, overview = store.read(PAGE), load(store, DOCUMENT, Overview).body
        if overview and not (stored and overview.edition.encode() in stored.data):
            page = render_overview(overview, store.uri(), clock.wall(), mask).encode(errors="replace")
            store.write(PAGE, page, stored.generation if stored else ABSENT)

    for step in (add_run, write_page):
        for number in itertools.count(1):
            try:
                step()
                break
            except (Conflict, Unavailable) as trouble:
                if number == MOST_TRIES or clock.now() >= deadline:
                    reason = "Other runs kept writing it." if isinstance(trouble, Conflict) else str(trouble)
                    raise Unavailable(reason) from None
                # Storage takes one write a second, and runs that collided must not do so again.
                clock.pause(store.backend.write_interval + chance.uniform(0, 0.1 + store.backend.write_interval))


def outcome_of(entry: HistoryEntry, store: Store) -> str:
    if entry.outcome != "running":
        return entry.outcome
    if entry.lease:
        return "running" if is_going(store, entry.lease, entry.run_id, entry.task_attempt) else KILLED
    return KILLED if store.clock.wall() - seconds_of(entry.started_at) > LONGEST_RUN else UNKNOWN


@dataclass(frozen=True)
class Reader:
    store: Store
    mask: Mask
    # With these limits, what is left over waits for the next reader.
    most_listed: int | None = None
    most_read: int | None = None
    wants_tables: bool = True

    def read(self, own_entry: str = "") -> tuple[Overview, str]:
        """Also gives the stored document's generation. `own_entry` is left to the caller."""
        stored = load(self.store, DOCUMENT, Overview)
        overview, listed = stored.body or Overview(), list(history.listing(self.store, _LATEST_LISTED))
        if len(listed) == _LATEST_LISTED and not (overview.is_whole and listed[-1].name >= min(overview.seen or "~")):
            overview.is_whole, listed = False, list(history.listing(self.store, self.most_listed))
        self._catch_up(overview, listed, own_entry)
        return overview, stored.generation

    def _catch_up(self, overview: Overview, listed: list[Entry], own_entry: str) -> None:
        generations = {entry.name: entry.generation for entry in listed}
        groups = history.names_by_job(listed).values()
        places = {name: place for names in groups for place, name in enumerate(names[:RUNS_KEPT])}
        overview.seen = {name: seen for name, seen in overview.seen.items() if name in places or name == own_entry}
        due = {name for name in places if overview.seen.get(name) not in ("", generations[name])}
        # A run that is killed does not change its entry.
        going = {run.entry for row in overview.jobs.values() for run in row.runs if run.outcome in ("running", UNKNOWN)}
        # Each job's latest run comes first, so that a frequent job does not crowd out a rare one.
        in_order = sorted((due | going) - {own_entry}, key=lambda name: (places.get(name, 0), name not in due, name))
        names, left_over = in_order[: self.most_read], in_order[self.most_read or len(in_order) :]
        entries = history.read_entries(self.store, names)
        outcomes = dict(self.store.clock.each(lambda name: (name, outcome_of(entries[name], self.store)), entries))
        for name, entry in entries.items():
            overview.add_run(name, entry, outcomes[name])
        for row in overview.jobs.values():
            # Its entry has expired, so nothing will ever say how it ended.
            row.runs = [run for run in row.runs if run.entry in entries or run.entry not in going.intersection(names)]
        overview.jobs = {key: row for key, row in overview.jobs.items() if row.runs}
        for name in generations.keys() & names:
            overview.seen[name] = generations[name] if name in entries and not entries[name].finished_at else ""

        successes = {row.last_success.entry for row in overview.jobs.values() if row.last_success}
        with_tables = [
            (name, entry)
            for name, entry in entries.items()
            if self.wants_tables and outcomes[name] != "running"
            if overview.is_whole or name in successes or places.get(name, 0) < _RUNS_WITH_TABLES
        ]
        self._add_tables(overview, with_tables)
        overview.is_whole = due.isdisjoint(left_over)

    def _add_tables(self, overview: Overview, entries: list[tuple[str, HistoryEntry]]) -> None:
        def read_status(pair: tuple[str, HistoryEntry]) -> RunStatus | None:
            return load(self.store, run_file(pair[1].run_id, STATUS), RunStatus).body

        # A few at a time, to keep the memory small.
        for few in (entries[start : start + 4] for start in range(0, len(entries), 4)):
            for (name, entry), status in zip(few, self.store.clock.each(read_status, few), strict=True):
                # Cloud Run's retry replaces the status of the try before it.
                if status and status.started_at == entry.started_at:
                    overview.add_tables(entry, status.target, self.mask.keys(status.nodes))
                    if entry.finished_at and not status.finished_at:
                        # Its last status is still on its way.
                        overview.seen.pop(name, None)

    def read_whole(self) -> Overview:
        """For a person who is waiting for the answer. It also looks further back for a last success."""
        overview, _ = self.read()
        overview.forget_the_old()
        unlucky = [key for key, row in overview.jobs.items() if not row.last_success and len(row.runs) == RUNS_KEPT]
        groups = history.names_by_job(history.listing(self.store)) if unlucky else {}
        for key in unlucky:
            older = groups.get(key, [])[RUNS_KEPT : history.PAGE]
            while older and not overview.jobs[key].last_success:
                for name, entry in history.read_entries(self.store, older[:RUNS_KEPT]).items():
                    if entry.outcome == "succeeded":
                        overview.add_run(name, entry, entry.outcome)
                del older[:RUNS_KEPT]
        return overview
