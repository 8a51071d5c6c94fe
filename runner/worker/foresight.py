"""What hooks and Jinja would send if they ran, as far as a rehearsal shows it and their words allow it."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from runner.planning.one_off import reads_one_off_flag
from runner.project.names import ONE_OFF_VARIABLE
from runner.project.node import AFTER, BEFORE, END, START, Hook, Relation, Templates
from runner.project.plan import Plan
from runner.sql import Action, Effects, Name, Statement, effects
from runner.sql.templates import TableWords, called, may_write, python_may_write
from runner.worker.engine.base import Engine, Scene

_HOOKS_BY_FLAG = re.compile(r"(?is)(pre|post)[_-]hook.*\b(if|else)\b|\bif\b.*(pre|post)[_-]hook")
_ELSEWHERE = re.compile(r"\b(meta|meta_get|graph|config|env_var)\b")
_TRAINS = re.compile(r"(?i)\b(create|replace)\s+model\b")
_OF_ROWS = (Action.ADDS, Action.CLEARS, Action.CHANGES)
_SETTING = re.compile(
    r"\b(var|env_var|target\.name|invocation_\w+|run_started_at|modules|flags|run_query|load_result|results"
    r"|selected_resources)\b"
)


@dataclass(frozen=True)
class Sent:
    """What a template comes to, with its Jinja's queries."""

    readings: list[Effects]
    # False if it asked the warehouse something, so that a real run may render it otherwise.
    is_exact: bool
    has_stopped: bool

    @property
    def statements(self) -> list[Statement]:
        return [each for reading in self.readings for each in reading.statements or ()]


@dataclass(frozen=True)
class Change:
    """What is sent, or may be, only because of a full refresh or a window."""

    is_other_sql: bool
    # None for any table. Of one that only the words of the code show, the name has only its last part.
    writes: set[Name] | None


@dataclass
class Writes:
    """What a hook or a node may write, besides its own table."""

    rewritten: set[Relation] = field(default_factory=set)
    inserted: set[Relation] = field(default_factory=set)
    # Those that a rehearsal which stopped short may have missed, some with only the last parts of their names.
    words: set[Name] = field(default_factory=set)
    # False if it may rewrite a table that cannot be told in advance.
    is_foreseen: bool = True
    # False if a rehearsal may have missed a statement that writes, for want of an answer or of real results.
    is_whole: bool = True

    @property
    def tables(self) -> set[Name]:
        return {name for name, is_routine in self.rewritten | self.inserted if not is_routine}


def may_write_any(statements: Iterable[Statement]) -> bool:
    """An export writes only files."""
    return any(each.may_write_any and each.verb not in ("export", "copy") for each in statements)


class Foresight:
    """A holder is a node, one of the project's hooks or a step. Each template is rehearsed once for each scene."""

    def __init__(self, engine: Engine, plan: Plan, hooks: list[Hook]) -> None:
        self.hooks = {hook.unique_id: hook for hook in hooks}
        self._engine = engine
        self._selected = tuple(plan.parents)
        self.effects = functools.cache(lambda sql: effects(sql, engine.warehouse.dialect))
        self.writes_of = functools.cache(self._writes_of)
        self._sent = functools.cache(self._rehearse)

    def hooks_in(self, *phases: str) -> list[Hook]:
        return [hook for hook in self.hooks.values() if hook.phase in phases]

    def has_write_word(self, template: str) -> bool:
        return may_write(self._engine.specs.mentions.code_reached_by(template))

    def _has_sql_elsewhere(self, template: str) -> bool:
        """Its statements may stand in YAML or in a variable, where only a rehearsal finds them."""
        return bool(_ELSEWHERE.search(self._engine.specs.mentions.code_reached_by(template)))

    def templates(self, holder: str) -> Templates:
        return Templates(self.hooks[holder].code) if holder in self.hooks else self._engine.templates(holder)

    def _rehearse(self, holder: str, template: str, scene: Scene) -> Sent:
        rehearsal = self._engine.rehearse(holder, [template], scene)
        return Sent(list(map(self.effects, rehearsal.statements)), rehearsal.is_exact, rehearsal.has_stopped)

    def _in_this_run(self, holder: str, template: str, has_flags: bool) -> Sent:
        selected = self._selected if holder in self.hooks else ()
        return self._sent(holder, template, Scene(False, has_flags and self._engine.has_one_off_flags, selected))

    def sent_by(self, holder: str, template: str) -> Sent:
        """With the one-off flags or without. A hook may also stop at a result that lacks what a real one has."""
        both = self._sent(holder, template, Scene()), self._in_this_run(holder, template, has_flags=True)
        readings = {reading.text: reading for each in both for reading in each.readings}
        return Sent(list(readings.values()), all(each.is_exact for each in both), both[1].has_stopped)

    @functools.cached_property
    def _by_word(self) -> dict[str, list[Name]]:
        specs, found = self._engine.specs, defaultdict[str, list[Name]](list)
        for function, tables in (("ref", specs.tables), ("source", specs.sources)):
            for node, name in tables.items():
                found[name[-1].lower()].append(name)
                found[called(function, self._engine.project.nodes[node].name)].append(name)
        return dict(found)

    def tables_called(self, words: Iterable[str]) -> list[Name]:
        """Among the project's tables and sources."""
        return [name for word in words for name in self._by_word.get(word, ())]

    def in_datasets(self, names: Iterable[Name], is_routine: bool = False) -> list[Relation]:
        """A temporary table has no dataset, and BigQuery's own metadata is no one's to claim."""
        resolved = map(self._engine.warehouse.resolve, names)
        return [Relation(name, is_routine) for name in resolved if len(name) == 3 and name[1].upper() != "_SESSION"]

    def _writes_of(self, holder: str) -> Writes:
        specs, templates = self._engine.specs, self.templates(holder)
        found = Writes(is_foreseen=not python_may_write(templates.python))
        hooks = templates.all if holder in self.hooks else templates.around
        writing = [
            each
            for each in templates.all
            if self.has_write_word(each) or (each in hooks and self._has_sql_elsewhere(each))
        ]
        for template in writing:
            self._add_writes(found, holder, template, is_query=template == templates.sql and holder not in self.hooks)
        # Only now, since `config()` holds the words of the hooks too.
        for template in (*writing, templates.materialization):
            self._add_unrehearsed(found, specs.mentions.table_words(template))
        own = {Relation(specs.tables.get(holder, ()))}
        return replace(found, rewritten=found.rewritten - own, inserted=found.inserted - own)

    def _add_writes(self, found: Writes, holder: str, template: str, is_query: bool) -> None:
        specs, sent, hook = self._engine.specs, self.sent_by(holder, template), self.hooks.get(holder)
        code, words = specs.mentions.code_reached_by(template), specs.mentions.table_words(template)
        phase = hook and hook.phase
        # Many projects create the same routines in every run, and need not take turns for that.
        may_differ = phase not in (START, END) or _SETTING.search(code)
        for reading in sent.readings:
            found.inserted.update(self.in_datasets(reading.inserts))
            found.rewritten.update(self.in_datasets(reading.writes - reading.inserts))
            routines = self.in_datasets(reading.defines, is_routine=True)
            # A query names a trained model as it does a table.
            found.rewritten.update(self.in_datasets(reading.defines if _TRAINS.search(reading.text) else ()))
            # Another target's own routines are elsewhere.
            shared = (each for each in routines if "target." in code and each.name[:2] != self._engine.home)
            found.rewritten.update(routines if may_differ else shared)
        is_whole = sent.is_exact and not (phase == END and "results" in code)
        is_unknown = may_write_any(sent.statements)
        is_seen = is_whole and not is_unknown and any(each.writes - each.inserts for each in sent.readings)
        # At the end, packages keep their own tables by computed names. `Watch` stops one that goes for any other.
        own = specs.own_mentions.table_words(template) if phase == END else words
        if words.rewrites_any and phase == END and not is_seen:
            named = (specs.own_mentions.table_words(each.code) for each in self.hooks_in(END))
            found.rewritten.update(Relation(name) for each in named for name in self.tables_called(each.read))
        found.is_foreseen &= is_seen or not (own.rewrites_any or (is_unknown and not is_query))
        # The table may be a log that the models read, and not an audit log.
        seen = [] if sent.has_stopped else [name for each in sent.readings for name in each.inserts]
        computed = {name for name in seen if name[-1].lower() not in own.inserted}
        found.is_foreseen &= sent.is_exact or len(computed) >= len(own.added_to)
        found.is_whole &= is_whole
        found.words |= set() if is_whole else self._unseen(holder, template) or set()

    def _add_unrehearsed(self, found: Writes, words: TableWords) -> None:
        """The tables that the code names as targets. Of one that the project does not know, only a word is known."""
        rehearsed = {name[-1].lower() for name in found.tables}
        found.rewritten.update(map(Relation, self.tables_called(words.rewritten - rehearsed)))
        found.is_foreseen &= words.rewritten <= rehearsed | self._by_word.keys()
        for word in words.inserted - rehearsed:
            found.inserted.update(map(Relation, self._by_word.get(word) or [(*self._engine.home, word)]))

    def targets(self, statements: Iterable[Statement]) -> set[Name]:
        resolve = self._engine.warehouse.resolve
        return {resolve(name) for each in statements for action, name in each.writes if action in _OF_ROWS}

    def _unseen(self, holder: str, template: str) -> set[Name] | None:
        """What a rehearsal that stopped short may have missed, or None for any table.

        A package's code is taken to write that package's tables, and those that the project names for it.
        """
        specs, package = self._engine.specs, holder.split(".")[1]
        words, own = specs.mentions.table_words(template), specs.own_mentions.table_words(template)
        if own.rewrites_any:
            return None
        found: set[Name] = {(word.rpartition("__")[2],) for word in own.written}
        computes_name = words.rewrites_any or words.added_to
        found.update(self.tables_called(own.read) if computes_name else ())
        owned = (name for name, owner in self.of_packages.items() if owner == package)
        return found.union(owned if computes_name or words.written else ())

    def for_flags(self, holder: str, template: str) -> Change | None:
        code = self._engine.specs.mentions.code_reached_by(template)
        is_step = holder in self.hooks and self.hooks[holder].phase in (BEFORE, AFTER)
        # A step is a command of its own, and gets only the variables.
        if not (ONE_OFF_VARIABLE.search(code) if is_step else reads_one_off_flag(code)):
            return None
        usual, now = (self._in_this_run(holder, template, has_flags) for has_flags in (False, True))
        texts = {each.text for each in usual.statements} ^ {each.text for each in now.statements}
        # One that the flag leaves out counts too, such as the delete of the days that are about to be added again.
        changed = [each for each in (*usual.statements, *now.statements) if each.text in texts]
        is_exact = usual.is_exact and now.is_exact
        # Its `config()` may choose the hooks by the flag, which a rehearsal does not show.
        may_choose = template == self.templates(holder).sql and bool(_HOOKS_BY_FLAG.search(template))
        unseen = self._unseen(holder, template) if may_choose or not is_exact else set()
        is_own = holder.split(".")[1] in ("step", self._engine.specs.project_name)
        is_unknown = unseen is None or (is_own and may_write_any(changed))
        return Change(bool(changed) or not is_exact, None if is_unknown else self.targets(changed).union(unseen or ()))

    @functools.cached_property
    def of_packages(self) -> dict[Name, str]:
        specs = self._engine.specs
        return {name: node.split(".")[1] for node, name in specs.tables.items() if name not in specs.own_tables}

    def is_unforeseen_at_end(self, table: Name) -> bool:
        """It is one of the project's own tables or sources, and no end hook was expected to rewrite it."""
        found = [self.writes_of(hook.unique_id) for hook in self.hooks_in(END)]
        is_expected = any(not each.is_foreseen or Relation(table) in each.rewritten for each in found)
        return table in self._engine.specs.own_tables and not is_expected
