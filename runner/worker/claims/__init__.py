"""The worker's side of taking turns with other runs: its threads wait here for their tables."""

import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping

from runner.protocol import EVERYTHING, Awaiting, Claims, ClaimsChanged, HooksDone, Others, WantHooks, WantTurn
from runner.worker.claims.agenda import Agenda
from runner.worker.claims.gate import Gate, Needs
from runner.worker.ledger import Line

_TICK = 0.2


class GivenUp(Exception):
    """The build is ending, so a node that was waiting for its table is not run."""


class Turns:
    """`forget` is told which tables earlier tickets have written, or None for any."""

    def __init__(
        self, line: Line, forget: Callable[[Collection[str] | None], None], news: threading.Condition | None = None
    ) -> None:
        self.is_ending: Callable[[], bool] = lambda: False
        # How often earlier tickets have finished writing a table.
        self.changes = 0
        self._line = line
        self._forget = forget
        self._news = news or threading.Condition()
        self._gate = Gate({})
        self._agenda: Agenda | None = None
        self._labels: dict[str, str] = {}
        self._others: Others | None = None
        self.is_exclusive = False
        self._in_threads: dict[str, set[str]] = {}
        self._reported: dict[str, str] = {}
        self._running = 0
        # By node: the tables that it claimed only when it came to read them.
        self.late_reads = defaultdict[str, dict[str, str]](dict)

    def claim_everything(self) -> None:
        if not self.is_exclusive:
            self._claim(Claims(is_exclusive=True))

    def claim(self, needs: Mapping[str, Needs], labels: Mapping[str, str]) -> None:
        with self._news:
            self._gate, self._labels = Gate(needs), dict(labels)
            self._gate.hear(self._others or Others())
        self._claim(self._gate.claims())

    def _claim(self, claims: Claims) -> None:
        self.is_exclusive = claims.is_exclusive
        turn = self._line.ask(WantTurn(claims))
        with self._news:
            # Later news may have overtaken the answer.
            if self._others is None:
                self.hear(turn.others)
        self._wait("", lambda: {EVERYTHING} if self._others and self._others.is_blocked else set())
        if not turn.is_alone:
            self._forget(None)

    def hear(self, others: Others) -> None:
        with self._news:
            self._others = others
            if written := self._gate.hear(others):
                self.changes += 1
                self._forget(written)
            if self._agenda:
                self._agenda.reconsider(others.wanted)
            self._report()
            self._news.notify_all()

    def schedule(self, parents: Mapping[str, Collection[str]], seconds: Mapping[str, float]) -> None:
        with self._news:
            self._agenda = Agenda(parents, seconds, self._gate)
            self._agenda.reconsider(self._others.wanted if self._others else ())

    def next_node(self, threads: int, will_not_run: Collection[str]) -> str:
        """It waits for a free thread too, so that the choice is made as late as it can be."""
        assert self._agenda
        with self._news:
            while True:
                doomed = self._agenda.held_up.keys() if self.is_ending() else will_not_run
                node = self._agenda.take(doomed) if self._running < threads or self.is_ending() else None
                self._report()
                if node:
                    self._running += 1
                    return node
                self._news.wait(_TICK)

    def leave_thread(self, node: str) -> None:
        assert self._agenda
        with self._news:
            self._running -= 1
            self._agenda.finish(node)
            self._report()
            self._news.notify_all()

    def enter_hooks(self, phase: str) -> None:
        # The end hooks run after a failure too.
        self._wait(phase, lambda: self._gate.obstacles(phase), may_give_up=False)
        if not self.is_exclusive:
            self._line.ask(WantHooks())

    def leave_hooks(self, phase: str, have_succeeded: bool) -> None:
        self._line.send(HooksDone(have_succeeded))
        self.done(phase, has_failed=not have_succeeded)

    def is_held_up(self, node: str) -> bool:
        with self._news:
            return bool(self._gate.obstacles(node))

    def await_readers(self, node: str) -> None:
        self._wait(node, lambda: self._gate.readers_of(node))

    def await_inputs(self, node: str, labels: Mapping[str, str]) -> bool:
        """Claim what a node has turned out to read. Give whether any of it was not claimed before."""
        if self.is_exclusive:
            return False
        with self._news:
            change = self._gate.also_reads(node, labels)
            if not change.also_reads:
                return False
            self._labels.update(labels)
            self.late_reads[node] |= {key: labels[key] for key in change.also_reads}
            self._line.send(change)
        self._wait(node, lambda: self._gate.being_written(change.also_reads))
        return True

    def done(self, node: str, has_failed: bool) -> None:
        with self._news:
            if (change := self._gate.done(node, has_failed)) != ClaimsChanged():
                self._line.send(change)

    def _wait(self, waiter: str, obstacles: Callable[[], set[str]], may_give_up: bool = True) -> None:
        with self._news:
            try:
                while keys := obstacles():
                    if may_give_up and self.is_ending():
                        raise GivenUp
                    self._in_threads[waiter] = keys
                    self._report()
                    self._news.wait(_TICK)
            finally:
                if self._in_threads.pop(waiter, None):
                    self._report()

    def _report(self) -> None:
        waiting = [*self._in_threads.values(), *(self._agenda.held_up.values() if self._agenda else ())]
        tables = {
            key: self._labels.get(key, "the warehouse" if key == EVERYTHING else "a table")
            for keys in waiting
            for key in keys
        }
        if tables != self._reported:
            self._reported = tables
            self._line.send(Awaiting(tables))
