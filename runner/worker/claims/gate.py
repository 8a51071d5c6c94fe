"""Which of a run's nodes may go, given the claims of earlier tickets, and when the run's own claims end."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from runner.protocol import Claims, ClaimsChanged, Others


@dataclass(frozen=True)
class Needs:
    writes: frozenset[str] = frozenset()
    reads: frozenset[str] = frozenset()
    # For a test: the tables that stay claimed for writing until it is done.
    tests: frozenset[str] = frozenset()
    # It is sure to write, as opposed to perhaps turning out to be current.
    must_write: bool = True
    # The tables that it only adds rows to, such as an audit log. Runs need not take turns at that.
    inserts: frozenset[str] = frozenset()


class Gate:
    def __init__(self, needs: Mapping[str, Needs]) -> None:
        self._needs = dict(needs)
        written = {key for each in needs.values() for key in each.writes}
        self._writers = Counter(key for each in needs.values() for key in each.writes | (each.tests & written))
        self._readers = Counter(key for each in needs.values() for key in each.reads)
        self._inserters = Counter(key for each in needs.values() for key in each.inserts)
        self._their_writes: set[str] = set()
        self._their_inserts: set[str] = set()
        self._their_reads: set[str] = set()

    def claims(self) -> Claims:
        return Claims(sorted(+self._writers), sorted(+self._readers), inserts=sorted(+self._inserters))

    def hear(self, others: Others) -> set[str]:
        """Give the tables that earlier tickets have finished writing, of which this run must forget what it knew."""
        written = self._their_writes.difference(others.writes) | self._their_inserts.difference(others.inserts)
        self._their_inserts = set(others.inserts)
        self._their_writes, self._their_reads = set(others.writes), set(others.reads)
        return written

    def obstacles(self, node: str) -> set[str]:
        """The tables that keep a node from starting."""
        if not (needs := self._needs.get(node)):
            return set()
        written = self.being_written(needs.reads | needs.writes) | (self._their_writes & needs.inserts)
        return written | (self.readers_of(node) if needs.must_write else set())

    def being_written(self, keys: Collection[str]) -> set[str]:
        return self._their_writes.intersection(keys) | self._their_inserts.intersection(keys)

    def readers_of(self, node: str) -> set[str]:
        """The node's tables that an earlier ticket has yet to read. It can be checked meanwhile, but not built."""
        needs = self._needs.get(node, Needs())
        return self._their_reads.intersection(needs.writes | needs.inserts)

    def holders_of(self, keys: Collection[str]) -> list[str]:
        needs = self._needs.items()
        return [node for node, each in needs if not (each.writes | each.reads | each.inserts).isdisjoint(keys)]

    def also_reads(self, node: str, keys: Collection[str]) -> ClaimsChanged:
        """For what only a node's compiled SQL has shown."""
        needs = self._needs.get(node, Needs())
        new = sorted(set(keys) - needs.reads - needs.writes - needs.inserts)
        self._needs[node] = replace(needs, reads=needs.reads.union(new))
        self._readers.update(new)
        return ClaimsChanged(also_reads=new)

    def done(self, node: str, has_failed: bool) -> ClaimsChanged:
        """A failed node's query may still be running, so its claims last until the run has ended its jobs."""
        needs = self._needs.pop(node, Needs())
        if has_failed:
            return ClaimsChanged()
        writes = needs.writes.union(key for key in needs.tests if key in self._writers)
        self._writers.subtract(writes)
        self._readers.subtract(needs.reads)
        self._inserters.subtract(needs.inserts)
        return ClaimsChanged(
            written=sorted(key for key in writes if not self._writers[key]),
            read=sorted(key for key in needs.reads if not self._readers[key]),
            inserted=sorted(key for key in needs.inserts if not self._inserters[key]),
        )
