"""What hooks would write if they ran, as far as a rehearsal shows it and their words allow it."""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass

from runner.project.names import READS_ONE_OFF_FLAG
from runner.project.node import AFTER, END, Hook
from runner.project.plan import Plan, reachable
from runner.sql import Action, Name, Statement, effects
from runner.sql.templates import may_write
from runner.worker.engine.base import Engine, Scene

_CONDITION = re.compile(r"(?i)\bwhere\b(?!\s*(true|1\s*=\s*1)\s*$)")
_OF_ROWS = (Action.ADDS, Action.CLEARS, Action.CHANGES)


@dataclass(frozen=True)
class Sent:
    statements: list[Statement]
    # Of a table that only the words of the code show, the name has only its last part.
    writes: set[Name]
    is_exact: bool = True


def may_write_any(statements: Iterable[Statement]) -> bool:
    """An export writes only files."""
    return any(each.may_write_any and each.verb not in ("export", "copy") for each in statements)


class Foresight:
    def __init__(self, engine: Engine, plan: Plan, hooks: list[Hook]) -> None:
        self.hooks = hooks
        self._engine = engine
        self._selected = list(plan.parents)
        self._sent = functools.cache(self._rehearse)

    def _rehearse(self, unique_id: str, code: str, has_flags: bool) -> Sent:
        engine = self._engine
        rehearsal = engine.rehearse(unique_id, [code], Scene(has_flags=has_flags, selected=self._selected))
        readings = (effects(sql, engine.warehouse.dialect) for sql in rehearsal.statements)
        statements = [each for reading in readings for each in reading.statements or ()]
        unseen = set() if rehearsal.is_exact else self._by_words(code)
        return Sent(statements, self._targets(statements) | unseen, rehearsal.is_exact)

    def _targets(self, statements: Iterable[Statement]) -> set[Name]:
        resolve = self._engine.warehouse.resolve
        return {resolve(name) for each in statements for action, name in each.writes if action in _OF_ROWS}

    def _by_words(self, code: str) -> set[Name]:
        """A name that Jinja holds in a variable may be any that the code has from `ref` or `source`."""
        words = self._engine.specs.mentions.table_words(code)
        held = (word for word in words.named if words.rewrites_any and word.startswith(("ref__", "source__")))
        return {(word.rpartition("__")[2],) for word in (*words.written, *held)}

    def for_flags(self, unique_id: str, code: str) -> Sent | None:
        """What it sends, or may send, only because of a full refresh or a window."""
        if not READS_ONE_OFF_FLAG.search(self._engine.specs.mentions.code_reached_by(code)):
            return None
        usual, now = self._sent(unique_id, code, False), self._sent(unique_id, code, True)
        texts = {each.text for each in usual.statements}
        new = [each for each in now.statements if each.text not in texts]
        if usual.is_exact and now.is_exact:
            return Sent(new, self._targets(new)) if texts != {each.text for each in now.statements} else None
        return Sent(new, self._targets(new) | self._by_words(code), is_exact=False)

    def starts_empty(self, unique_id: str) -> bool:
        """A pre-hook takes out all of its rows, so it holds only those of its last run."""
        sent = (self._sent(unique_id, code, False) for code in self._engine.templates(unique_id).pre_hooks)
        clearing = [each for hook in sent for each in hook.statements if each.verb in ("delete", "truncate")]
        whole = (each for each in clearing if not _CONDITION.search(each.text))
        return self._engine.specs.tables[unique_id] in self._targets(whole)

    def takes_rows_for_loaded(self, unique_id: str) -> bool:
        """A hook may empty or mark a table above the node once the rows have passed, whether or not the node runs."""
        engine, specs = self._engine, self._engine.specs

        def passes_rows_on(node: str) -> bool:
            """An incremental model keeps them for later."""
            return node not in specs.tables or specs[node].shape != "incremental" or self.starts_empty(node)

        lineage = reachable([unique_id], lambda each: filter(passes_rows_on, engine.project.nodes[each].parents))
        above = lineage & specs.tables.keys()
        hooks = [(hook.unique_id, hook.code) for hook in self.hooks if hook.phase in (END, AFTER)]
        hooks += [(each, code) for each in above - {unique_id} for code in engine.templates(each).post_hooks]
        written = {
            name
            for holder, code in hooks
            if may_write(specs.mentions.code_reached_by(code))
            for name in self._sent(holder, code, False).writes - {specs.tables.get(holder)}
        }
        return bool(written) and any(specs.may_read(each, written) for each in above)
