"""The ledger in the store: one record for each table, written from the background."""

import threading
from collections.abc import Collection
from dataclasses import dataclass, field

from msgspec.structs import replace

from runner.clock import Grace, Task, allowing
from runner.outcome import RunError
from runner.records import Built, Record, TableRecord
from runner.store import Store
from runner.store.base import Unavailable
from runner.store.documents import OwnedDocument, TakenOver, load

LEDGER = "ledger/"
_AT_ONCE = 16
_SETTLE_SECONDS = 40
_RETRY_SECONDS = 0.25


@dataclass
class _Entry:
    document: OwnedDocument
    # As it is to be, and as it is in the store.
    record: Record
    stored: Record
    is_being_written: bool = False
    waiting: list[threading.Event] = field(default_factory=list)


class Ledger:
    def __init__(self, store: Store, owner: str) -> None:
        self._store = store
        self._clock = store.clock
        self._owner = owner
        self._entries: dict[str, _Entry] = {}
        self._mutex = threading.Lock()
        self._fatal: Exception | None = None
        self._trouble: Exception | None = None

    def read(self, keys: Collection[str]) -> dict[str, Record]:
        """From the store, since another run may have written them. What this run has yet to write stands."""
        self._clock.each(self._open, keys, _AT_ONCE)
        with self._mutex:
            return {key: self._entries[key].record for key in keys}

    def _open(self, key: str) -> None:
        name, entry = f"{LEDGER}{key}.json", self._entries.get(key)
        before = entry and entry.stored
        record, generation = self._load(name)
        with self._mutex:
            if entry is None:
                self._entries[key] = _Entry(OwnedDocument(self._store, name, self._owner, generation), record, record)
            elif entry.record is entry.stored is before and not entry.is_being_written and self._store.remembers:
                entry.record = entry.stored = record
                entry.document.follow(generation)

    def _load(self, name: str) -> tuple[Record, str]:
        found = load(self._store, name, Record)
        return found.body or Record(TableRecord(is_damaged=found.damaged)), found.generation

    def save_table(self, key: str, table: TableRecord) -> None:
        entry = self._entries[key]
        with self._mutex:
            if table != entry.record.table:
                entry.record = replace(entry.record, table=table)
        self._write_soon(entry)

    def save_test(self, key: str, test: str, passed: Built | None, is_last: bool) -> None:
        """A table's tests are written together, after the last of them."""
        entry = self._entries[key]
        with self._mutex:
            others = {name: each for name, each in entry.record.tests.items() if name != test}
            entry.record = replace(entry.record, tests=others | {test: passed} if passed else others)
        if is_last or not passed:
            self._write_soon(entry)

    def check(self) -> None:
        if self._fatal:
            raise self._fatal

    def settle(self, keys: Collection[str] | None = None) -> None:
        """Return once these records, or all, are in the store."""
        entries = self._entries.copy()
        wanted = entries.values() if keys is None else [entries[key] for key in keys if key in entries]
        self._clock.each(self._settle, [entry for entry in wanted if entry.record is not entry.stored], _AT_ONCE)

    def _settle(self, entry: _Entry) -> None:
        done = self._clock.event()
        self._write_soon(entry, done)
        if not self._clock.wait(done, _SETTLE_SECONDS):
            raise self._trouble or Unavailable(f"Could not write {self._store.uri(entry.document.name)}: no answer.")
        self.check()

    def close(self) -> None:
        """A write that came after the lock was released would spoil the next run's."""
        self._fatal = self._fatal or RunError("The ledger is closed.")

    def _write_soon(self, entry: _Entry, done: threading.Event | None = None) -> None:
        with self._mutex:
            entry.waiting += [done] if done else []
            was_being_written, entry.is_being_written = entry.is_being_written, True
        if not was_being_written:
            Task(self._clock, lambda: self._keep_writing(entry))

    @allowing(Grace.FAREWELL)
    def _keep_writing(self, entry: _Entry) -> None:
        while True:
            with self._mutex:
                if self._fatal or entry.record is entry.stored:
                    waiting, entry.waiting, entry.is_being_written = entry.waiting, [], False
                    break
            try:
                self._write(entry)
            except Unavailable as trouble:
                self._trouble = trouble
                self._clock.event().wait(_RETRY_SECONDS)
            except Exception as fatal:
                self._fatal = fatal
        for done in waiting:
            done.set()

    def _write(self, entry: _Entry) -> None:
        self._store.await_turn(entry.document.name)
        record = entry.record
        try:
            entry.document.save(record)
            entry.stored = record
        except TakenOver:
            theirs, generation = self._load(entry.document.name)
            with self._mutex:
                has_own_news = entry.record.table != entry.stored.table
                if has_own_news and theirs.table != entry.stored.table:
                    raise
                # Any run may test a table that it only reads, so passes are merged and are no conflict.
                withdrawn = entry.stored.tests.keys() - entry.record.tests.keys()
                new = {name: each for name, each in entry.record.tests.items() if each != entry.stored.tests.get(name)}
                tests = {name: each for name, each in theirs.tests.items() if name not in withdrawn} | new
                entry.record, entry.stored = Record(entry.record.table if has_own_news else theirs.table, tests), theirs
            entry.document.follow(generation)
