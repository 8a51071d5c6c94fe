"""Adds a run that has ended to the overview in the store, and writes the page again."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from random import Random
from typing import TypeVar

from runner.clock import Task
from runner.logs.masking import Mask
from runner.reporting.overview import page
from runner.reporting.overview.document import DOCUMENT, PAGE, Overview
from runner.reporting.overview.reading import IsGoing, Reader
from runner.reporting.record import RunRecord
from runner.store import Store
from runner.store.base import ABSENT, Conflict, Unavailable
from runner.store.documents import load, save

T = TypeVar("T")

MOST_LISTED, MOST_READ, MOST_TRIES = 20_000, 32, 6
# No try begins later than this. The next run adds what this one could not.
_SECONDS = 10
_CALL_SECONDS = 5


def keep_overview(store: Store, record: RunRecord, is_going: IsGoing, mask: Mask) -> None:
    store = replace(store, patience=0, timeout=_CALL_SECONDS)
    clock, name, entry = store.clock, record.history_name, record.history_entry()
    reader = Reader(store, is_going, mask, MOST_LISTED, MOST_READ)
    deadline, chance = clock.now() + _SECONDS, Random(name)

    def persist(first: Callable[[], T], again: Callable[[], T]) -> T:
        for number in range(1, MOST_TRIES + 1):
            try:
                return first() if number == 1 else again()
            except (Conflict, Unavailable) as trouble:
                if number == MOST_TRIES or clock.now() >= deadline:
                    reason = "Other runs kept writing it." if isinstance(trouble, Conflict) else str(trouble)
                    raise Unavailable(reason) from None
                # Storage takes one write a second, and runs that collided must not do so again.
                clock.pause(store.backend.write_interval + chance.uniform(0, 0.1 + store.backend.write_interval))
        raise AssertionError

    def add_run() -> Overview | None:
        overview, generation = reader.read(own_entry=name)
        overview.add_run(name, entry, entry.outcome)
        reader.add_tables(overview, entry, record.status())
        overview.seen[name] = ""
        overview.forget_the_old()
        overview.edition = record.execution.token
        page_before.result()
        save(store, DOCUMENT, overview, generation)
        return overview

    def add_run_unless_added() -> Overview | None:
        """In a crowd, whoever wins has read the others from the history."""
        stored = load(store, DOCUMENT, Overview).body
        return None if stored and stored.seen.get(name) == "" else add_run()

    def write_page(generation: str, overview: Overview) -> None:
        store.write(PAGE, page.render(overview, store.uri(), clock.wall(), mask).encode(errors="replace"), generation)

    def write_page_unless_current() -> None:
        stored, overview = store.read(PAGE), load(store, DOCUMENT, Overview).body
        if overview and not (stored and overview.edition.encode() in stored.data):
            write_page(stored.generation if stored else ABSENT, overview)

    def look_at_page() -> str | None:
        try:
            return store.generation_of(PAGE)
        except Unavailable:
            return None

    # Known before the document is written, so that a page is never replaced by one of an older document.
    page_before = Task(clock, look_at_page)
    written = persist(add_run, add_run_unless_added)
    generation = page_before.result()
    first = partial(write_page, generation, written) if written and generation else write_page_unless_current
    persist(first, write_page_unless_current)
