"""Keeps a run from adding an ancestor whose build would use up rows that another model has yet to take."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from runner.planning.one_off import advice_on_draining, refuse_to_drain
from runner.project.node import AFTER, BEFORE, END, START, key_of
from runner.project.plan import Plan, reachable
from runner.protocol import Order
from runner.sql import Action, Name, Statement
from runner.worker.draining import Draining
from runner.worker.engine.base import Engine, Failure
from runner.worker.foresight import Foresight, Writes
from runner.worker.ledger import LedgerCache
from runner.worker.one_off import added_tables


@dataclass(frozen=True)
class Marks:
    """The tables that a build leaves otherwise than it found them."""

    # With those that are only scratch.
    seen: set[Name] = field(default_factory=set)
    written: set[Name] = field(default_factory=set)
    # Less those that a loader, a key map or an erasure only prepares for it.
    spent: set[Name] = field(default_factory=set)
    # It does more than add rows to these.
    changed: set[Name] = field(default_factory=set)
    # It takes rows out of these, and puts none back.
    removed: set[Name] = field(default_factory=set)

    def __or__(self, other: "Marks") -> "Marks":
        return Marks(**{name: value | getattr(other, name) for name, value in vars(self).items()})


class Starving:
    def __init__(
        self, engine: Engine, plan: Plan, foresight: Foresight, ledger: LedgerCache, draining: Draining
    ) -> None:
        self._engine = engine
        self._selected = plan.parents.keys()
        self._foresight = foresight
        self._ledger = ledger
        self._draining = draining
        self.marks_of = functools.cache(self._find_marks)
        self._takes_rows_from = functools.cache(self._reads_for_rows)
        self._takers = functools.cache(self._takers_of)

    def starves(self, unique_id: str, is_one_off: bool, marks: Marks | None = None) -> bool:
        """Its build writes a table that its rows come from, and so may use up rows that another model has to keep.

        That is a model outside the plan. To a one-off run it is any, since the job may have left it a batch to take.
        """
        specs = self._engine.specs
        found = marks or self.marks_of(unique_id)
        if is_one_off and not (marks or specs[unique_id].accumulates):
            found |= self._marks_after(unique_id)
        marked = found.written if is_one_off else found.written & found.spent
        for table in filter(self._keeps_state, marked - {specs.tables[unique_id]}):
            readers = self._readers(unique_id, table)
            others = (each for each in self._takers(is_one_off) if each != unique_id) if readers else ()
            if any(self._is_starved(each, readers, table, found) for each in others):
                return True
        if marks or specs[unique_id].accumulates or specs[unique_id].shape == "view" or unique_id not in self._selected:
            return False
        # Its watermark may be a model below it, which this run moves.
        is_batch = not self._draining.read_back(unique_id).isdisjoint(self._selected)
        return is_batch and any(unique_id in self._draining.feeding(each) for each in self._takers(False))

    def _is_starved(self, unique_id: str, readers: set[str], table: Name, marks: Marks) -> bool:
        feeding = self._draining.feeding(unique_id)
        batches = (self._engine.specs[each] for each in readers if not self._engine.specs[each].accumulates)
        if not readers.isdisjoint(feeding) or any(self._readers(unique_id, each.table) for each in batches):
            return True
        if table not in marks.changed or not self._readers(unique_id, table):
            return False
        # A table of watermarks has a row for each model that writes it.
        return table in marks.removed or not any(table in self.marks_of(each).written for each in feeding)

    def takes_from_elsewhere(self, unique_id: str, marks: Marks | None = None) -> bool:
        """It marks an input outside its target's dataset, where another target's build of it looks too."""
        written = (marks or self.marks_of(unique_id)).written | self._marks_after(unique_id).written
        own, home = self._engine.specs.tables[unique_id], self._engine.home
        return any(name != own and name[:-1] != home and self._readers(unique_id, name) for name in written)

    def _keeps_state(self, table: Name) -> bool:
        """A model that the run builds whole is made again by the next run too."""
        owner = self._draining.owners.get(key_of(table))
        return not (owner and owner in self._selected) or self._engine.specs[owner].accumulates

    def _marks_after(self, unique_id: str) -> Marks:
        """What its children take out, what the end hooks empty, and what those write from its rows."""
        specs = self._engine.specs
        children = (self.marks_of(each).removed for each in self._draining.children[unique_id] if each in specs.tables)
        marked = (written for read, written in self._draining.at_end if specs.tables[unique_id] in read)
        return Marks(written=self._emptied_at_end.union(*children, *marked))

    def _takers_of(self, in_plan_too: bool) -> list[str]:
        specs = self._engine.specs
        candidates = (specs[node] for node in specs.tables if in_plan_too or node not in self._selected)
        return [
            node.unique_id
            for node in candidates
            if node.accumulates or self._draining.hands_on([node.unique_id], {node.table, *node.declared})
        ]

    @functools.cached_property
    def _emptied_at_end(self) -> set[Name]:
        """Less what the run fills again at its start."""
        foresight = self._foresight
        emptied = (self._draining.cleared_by(hook.unique_id, [hook.code]) for hook in foresight.hooks_in(END, AFTER))
        return set[Name]().union(*emptied) - foresight.targets(filter(_fills, self._at_start))

    def _reads_for_rows(self, unique_id: str, table: Name) -> bool:
        """Unlike `may_read`, it leaves out what only its hooks name, and a word that is no table where that shows."""
        foresight, specs, nodes = self._foresight, self._engine.specs, self._engine.project.nodes
        if not self._draining.may_read(unique_id, tables := {table}):
            return False
        templates, read = foresight.templates(unique_id), set[Name]()
        if templates.python:
            return True
        for node in reachable([unique_id], lambda each: (n for n in nodes[each].parents if nodes[n].is_ephemeral)):
            own = foresight.templates(node)
            read |= self._draining.sent_reading(node, [own.sql])
            if not foresight.sent_by(node, own.sql).is_exact:
                words = specs.mentions.table_words(own.for_rows).read
                read.update(foresight.tables_called(words), (name for name in tables if name[-1].lower() in words))
        # A pre-hook may stage its rows.
        for reading in (each for hook in templates.pre_hooks for each in foresight.sent_by(unique_id, hook).readings):
            if not read.isdisjoint(foresight.targets(reading.statements or ())):
                read.update(map(self._engine.warehouse.resolve, reading.tables))
        # Its last build has seen behind the views outside the project.
        built, of_hooks = (
            self._ledger.last_build(specs[unique_id]),
            self._draining.sent_reading(unique_id, templates.around),
        )
        hidden = tables - of_hooks - set(specs[unique_id].declared)
        return not read.isdisjoint(tables) or bool(built and built.inputs.keys() & map(key_of, hidden))

    def _readers(self, unique_id: str, table: Name) -> set[str]:
        """The node and those that feed it, if they take their rows from the table or pick them by it."""
        return {each for each in self._draining.feeding(unique_id) if self._takes_rows_from(each, table)}

    def _find_marks(self, unique_id: str) -> Marks:
        foresight, templates = self._foresight, self._foresight.templates(unique_id)
        if foresight.writes_of(unique_id) == Writes():
            return Marks()
        jinja = (
            foresight.sent_by(unique_id, templates.sql).statements
            if foresight.has_write_word(templates.for_rows)
            else []
        )
        own = (each for each in jinja if each.writes)
        first, last = (
            [each for hook in hooks for each in foresight.sent_by(unique_id, hook).statements]
            for hooks in (templates.pre_hooks, templates.post_hooks)
        )
        return self.marks_in([*own, *first], last)

    def marks_in(self, first: Sequence[Statement], last: Sequence[Statement]) -> Marks:
        """Of the statements before a node's own and after it. A table that they make afresh for it is only scratch."""
        foresight, resolve = self._foresight, self._engine.warehouse.resolve
        read, loaded, spent = set[Name](), set[Name](), foresight.targets(last)
        fresh = foresight.targets(filter(_starts_anew, self._at_start))
        for each in first:
            targets = {resolve(each.target)} if each.target else set()
            # An update may move a window, or claim rows.
            spent |= targets if each.verb == "update" else set() if each.loads else targets & read
            read.update(map(resolve, foresight.effects(each.text).tables))
            fresh.update(targets - read if _starts_anew(each) else ())
            loaded.update(targets - read if each.loads else ())
        # A new column or option moves no row.
        sent = [each for each in (*first, *last) if each.verb != "alter" or each.renamed_to]
        cleared = (each for each in sent if each.action is Action.CLEARS and not each.loads)
        removed = foresight.targets(cleared) - foresight.targets(each for each in last if each.loads)
        changed = foresight.targets(each for each in sent if each.action is not Action.ADDS)
        written = changed | foresight.targets(each for each in sent if each.loads)
        scratch = fresh | (loaded & foresight.targets(each for each in last if each.empties))
        return Marks(written, written - scratch, spent, changed - scratch, removed - scratch)

    @functools.cached_property
    def _at_start(self) -> list[Statement]:
        hooks = self._foresight.hooks_in(BEFORE, START)
        sent = (self._foresight.sent_by(hook.unique_id, hook.code) for hook in hooks)
        return [statement for each in sent for statement in each.statements if statement.writes]


def _starts_anew(statement: Statement) -> bool:
    return statement.empties or (statement.verb in ("create", "drop") and statement.action is not Action.ADDS)


def _fills(statement: Statement) -> bool:
    return statement.loads or (statement.verb == "create" and statement.action is not Action.ADDS)


class DrainGuard:
    def __init__(self, engine: Engine, plan: Plan, order: Order, starving: Starving) -> None:
        assert order.build
        override = order.build.override
        self._starving, self._selection = starving, order.selection
        self._added, self._is_sampled = added_tables(engine, plan), engine.project.is_sampled
        self._is_one_off = override.has_values or "selection" in override.settings or engine.has_window
        self._has_other_place = override.has_other_place

    def _drains(self, node: str, marks: Marks | None = None) -> bool:
        is_shared = self._has_other_place and self._starving.takes_from_elsewhere(node, marks)
        return is_shared or self._starving.starves(node, self._is_one_off or self._is_sampled, marks)

    def check(self, missing_among: Callable[[set[str]], set[str]]) -> None:
        taking = set(filter(self._drains, self._added))
        refuse_to_drain(missing_among(taking) if self._is_sampled else taking, self._selection)

    def before_emptying(self, holder: str, statements: Sequence[Statement]) -> None:
        """For a table whose name, or a branch whose turn, only the real run has shown."""
        if holder in self._added:
            marks, seen = self._starving.marks_in([], statements), self._starving.marks_of(holder).seen
            if self._drains(holder, replace(marks, written=marks.written - seen)):
                raise Failure(advice_on_draining([holder], self._selection))
