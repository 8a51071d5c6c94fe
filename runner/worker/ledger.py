"""The worker's copy of the ledger. It reads from the supervisor, and tells it of each change."""

import threading
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Protocol, TypeVar

from msgspec.structs import replace

from runner.project.node import NodeSpec
from runner.protocol import MarkTable, Message, Question, SaveTable, SaveTest, WantRecords, Writer
from runner.records import Built, Record, TableRecord, digest

T = TypeVar("T")
_FAILURE = "failed"


class Line(Protocol):
    def send(self, message: Message) -> None: ...

    def ask(self, question: Question[T]) -> T: ...


class LedgerCache:
    def __init__(self, line: Line) -> None:
        self.line = line
        self._writers: dict[str, Writer] = {}
        self._records: dict[str, Record] = {}
        self._tests_to_come: Counter[str] = Counter()
        self._stale: set[str] = set()
        self._fetching = threading.Lock()
        self._passing = threading.Lock()
        self._mutex = threading.Lock()

    def fetch(self, keys: Iterable[str]) -> None:
        with self._fetching:
            if wanted := sorted(key for key in set(keys) if key not in self._records or key in self._stale):
                self._stale.difference_update(wanted)
                writers = {key: self._writers[key] for key in wanted if key in self._writers}
                records = self.line.ask(WantRecords(wanted, writers))
                self._records.update(records)

    def stored(self, keys: Collection[str]) -> dict[str, Record]:
        """As the store has them now, whoever has written them since this run read them."""
        return self.line.ask(WantRecords(sorted(keys), {})) if keys else {}

    def introduce(self, writers: Mapping[str, Writer]) -> None:
        self._writers.update(writers)
        self.forget(writers.keys() & self._records.keys())

    def forget(self, keys: Collection[str] | None) -> None:
        """Another run has written these records, or any. The next `fetch` reads them again."""
        self._stale.update(list(self._records) if keys is None else keys)

    def expect_tests(self, tests: Iterable[NodeSpec]) -> None:
        self._tests_to_come.update(test.key for test in tests)

    def note_test_done(self, test: NodeSpec) -> None:
        with self._mutex:
            self._tests_to_come[test.key] -= 1

    def table(self, key: str) -> TableRecord:
        return self._records[key].table

    def has_table(self, key: str) -> bool:
        return key in self._records

    def built(self, node: NodeSpec) -> Built | None:
        """Its last build or pass, if that is complete."""
        record = self._records[node.key]
        if node.is_test:
            return record.tests.get(digest(node.unique_id))
        return None if record.table.is_dirty else record.table.built

    def has_failed(self, key: str) -> bool:
        """A test or a node that rests on its last build has."""
        record = self._records[key]
        failure, built = record.tests.get(_FAILURE), record.table.built
        return bool(failure and built and (failure.run_id, failure.at) == (built.run_id, built.at))

    def note_pass(self, test: NodeSpec, keys: Iterable[str]) -> None:
        """The stand-ins among these tables no longer wait for it."""
        with self._passing:
            for key in keys:
                table, passed = self.table(key), digest(test.unique_id)
                if passed in table.tests_due:
                    self.save(key, replace(table, tests_due=[each for each in table.tests_due if each != passed]))

    def save_failure(self, key: str) -> None:
        """It names the build that failed, and is kept with the passes, since any run may test a table."""
        self.fetch([key])
        if built := self.table(key).built:
            self.line.send(SaveTest(key, _FAILURE, Built(recipe=built.recipe, run_id=built.run_id, at=built.at), True))

    def last_build(self, node: NodeSpec) -> Built | None:
        """Even if another has begun since."""
        return self.built(node) if node.is_test else self.table(node.key).built

    def parent_revisions(self, parents: Iterable[NodeSpec]) -> str:
        return digest([built and built.revision for built in map(self.last_build, parents)])

    def save(self, key: str, table: TableRecord, is_awaited: bool = False) -> None:
        """With `is_awaited`, return once it is in the store."""
        self.assume(key, table)
        self.line.ask(MarkTable(key, table)) if is_awaited else self.line.send(SaveTable(key, table))

    def assume(self, key: str, table: TableRecord) -> None:
        """For this run alone."""
        with self._mutex:
            self._records[key] = replace(self._records[key], table=table)

    def save_built(self, node: NodeSpec, built: Built | None, to_store: bool = True) -> None:
        if not node.is_test:
            (self.save if to_store else self.assume)(node.key, replace(self.table(node.key), built=built))
            return
        test = digest(node.unique_id)
        with self._mutex:
            record = self._records[node.key]
            others = {name: passed for name, passed in record.tests.items() if name != test}
            self._records[node.key] = replace(record, tests=others | {test: built} if built else others)
        if to_store and (built or test in record.tests):
            self.line.send(SaveTest(node.key, test, built, is_last=self._tests_to_come[node.key] == 0))
