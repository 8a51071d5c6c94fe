"""Follows what the project's own SQL writes as it is sent, from a node's Jinja, a hook or a step."""

import functools
import threading
from collections.abc import Callable, Collection, Iterable, Sequence

from runner.project.node import AFTER, END, Relation, covers, key_of, label_of
from runner.project.plan import is_around_build
from runner.protocol import BuildOrder, Suspects
from runner.reuse.currency import ANY_SOURCE, SOME_TABLE, loaded
from runner.sql import Action, Name, Statement, code_of
from runner.sql.templates import writes_in
from runner.worker.claims import Turns
from runner.worker.engine.base import Failure
from runner.worker.ledger import Line
from runner.worker.observe import Observer
from runner.worker.one_off import Shaped
from runner.worker.set_up import FromTriggers, SetUp


class Watch:
    def __init__(self, order: BuildOrder, observer: Observer, turns: Turns, line: Line, shaped: Shaped) -> None:
        self.shaped = shaped
        self._attempt = order.attempt
        self._observer = observer
        self._turns = turns
        self._line = line
        self._mutex = threading.Lock()
        # For each source whose readers a retry builds again if it has moved: the attempt that put it in doubt.
        self.suspects = dict(order.suspects)
        # The sources above the plan.
        self.sources: Collection[Name] = ()
        # The planned microbatch tables, of which a retry keeps a part.
        self.batched: Collection[Name] = ()
        # By node: the tables that it has written besides its own, or None for any.
        self._written: dict[str, frozenset[Name] | None] = {}
        self._before_loading: dict[tuple[Name, Callable[[Name], str]], str] = {}
        self.set_up, self.from_triggers = SetUp(observer), FromTriggers(observer)
        # The planned tables that a build replaces whole, whatever a hook has done to them.
        self.replaced: Collection[Name] = ()
        # A node was not run though there may be new rows above it.
        self.has_passed_over = False
        self.is_unforeseen_at_end: Callable[[Name], bool] = lambda _: False
        self.before_emptying: Callable[[str, Sequence[Statement]], None] = lambda _, __: None
        self.before_rewriting: Callable[[str, Collection[Name]], None] = lambda _, __: None
        self._read = functools.lru_cache(100)(observer.read)

    def before_lookup(self, holder: str, table: Name) -> None:
        self._await(holder, [Relation(self._observer.warehouse.resolve(table))] if self._is_sharing(holder) else [])

    def before_query(self, holder: str, sql: str, used: Collection[str]) -> None:
        is_around = is_around_build(holder)
        if is_around and holder.partition(".")[2].startswith((END, AFTER)):
            if END in holder and (self.has_passed_over or not self._turns.is_exclusive):
                self._stop_unforeseen(sql)
            return
        self.from_triggers.note(holder, sql, used)
        if is_around:
            self.set_up.note(holder, sql, used)
            if not (self._attempt > 1 or self.shaped.is_possible):
                return
        reading = self._read(sql)
        names = None if reading.may_write_any else frozenset(map(self._observer.warehouse.resolve, reading.writes))
        rewritten = list(map(self._observer.warehouse.resolve, reading.writes - reading.inserts))
        if emptying := [each for each in reading.statements or () if each.empties]:
            self.before_emptying(holder, emptying)
        if self._is_sharing(holder):
            self._await(holder, [*self._observer.read_by(reading), *map(Relation, rewritten)])
        self.before_rewriting(holder, rewritten)
        if names is None or names or reading.defines:
            earlier = self._written.get(holder, frozenset())
            self._written[holder] = None if names is None or earlier is None else earlier | names
            self._note_loading(names, rewritten, is_around)
        self.shaped.note_query(holder, reading, used)

    def _stop_unforeseen(self, sql: str) -> None:
        """The run has shared the warehouse or left rows unread, in trust that a package keeps to its own tables."""
        if all(action is Action.ADDS for action, _ in writes_in(code_of(sql))):
            return
        sent = (each for each in self._read(sql).statements or () if each.verb != "alter")
        for name in (
            name for each in sent for action, name in each.writes if action in (Action.CLEARS, Action.CHANGES)
        ):
            if self.is_unforeseen_at_end(table := self._observer.warehouse.resolve(name)):
                raise Failure(
                    f"An on-run-end hook was about to rewrite {label_of(table)}, which could not be told before the "
                    "build, and rows could be lost. Name the table with ref() or source() in one of the project's own "
                    "on-run-end hooks, beside the call of that macro."
                )

    def _is_sharing(self, holder: str) -> bool:
        """The project's hooks hold a lock that an earlier run may need, so they must not wait for that run."""
        return not (self._turns.is_exclusive or is_around_build(holder))

    def _await(self, holder: str, relations: Iterable[Relation]) -> None:
        self._turns.await_inputs(holder, {relation.key: label_of(relation.name) for relation in relations})

    def forget_stamps(self, holder: str) -> None:
        """Of what it has written."""
        written, stamps = self._written.get(holder, ()), self._observer.stamps
        stamps.forget_all() if written is None else stamps.forget(written)

    def _note_loading(self, names: Collection[Name] | None, rewritten: Collection[Name], is_around: bool) -> None:
        """What a retry itself writes, a slow run would not have met."""
        if self._attempt > 1:
            warehouse = self._observer.warehouse
            self.suspect([SOME_TABLE, *([ANY_SOURCE] if names is None else map(key_of, names))])
            sources = {each for each in self.sources if names is None or any(covers(each, name) for name in names)}
            for name in (
                sources.union(self.batched if names is None else names).difference(self.replaced) if is_around else ()
            ):
                # Equal counts show equal rows only after an insert. Only a table that is named is worth a scan.
                look = self._stamp if names is None else warehouse.row_digest if name in rewritten else self._content
                if (name, look) not in self._before_loading:
                    self._before_loading[name, look] = look(name)

    def _stamp(self, name: Name) -> str:
        return self._observer.warehouse.table(name, count_rows=True).stamp

    def _content(self, name: Name) -> str:
        return self._observer.warehouse.table(name, count_rows=True).content

    def after_loading(self) -> None:
        """A model that is not safe to repeat cannot simply be built again, so it must know whether rows are new."""
        self._observer.stamps.forget_all()
        self.suspect(
            [loaded(key_of(name)) for (name, look), then in self._before_loading.items() if look(name) != then]
        )
        self._before_loading.clear()

    def suspect(self, keys: Iterable[str]) -> None:
        with self._mutex:
            if new := [key for key in keys if self.suspects.get(key) != self._attempt]:
                self.suspects |= dict.fromkeys(new, self._attempt)
                self._line.send(Suspects(new))
