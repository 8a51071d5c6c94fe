"""Whether a second run of an incremental model or a snapshot, on the same inputs, would add its rows again."""

import functools
from collections.abc import Callable, Collection, Iterable, Sequence

from runner.project.node import Compiled, Loading, Repeat
from runner.sql import Action, Name, Statement, effects, whole_name
from runner.sql.repeats import Marks, is_partial_delete, may_be_strict, sets_a_filter, tree_of

_WRITES = (Action.ADDS, Action.CHANGES, Action.CLEARS, Action.MAKES_TEMPORARY)


class Repetition:
    def __init__(self, loading: Loading, compiled: Compiled, dialect: str) -> None:
        self._loading, self._compiled, self._dialect = loading, compiled, dialect
        self._own = self._whole(loading.table)
        self._tree = functools.cache(lambda sql: tree_of(sql, dialect))
        self._rows = self._tree(compiled.sql)

    def verdict(self, project_hooks: Callable[[], Sequence[str]], run_values: Collection[str]) -> Repeat:
        compiled, rows, key, marks = self._compiled, self._rows, self._loading.key, self._marks_in([self._own])
        body, hooks = self._statements([compiled.sql]), self._statements(compiled.pre_hooks)
        header, read = body[:-1] if rows else body, self._filters(body)
        if rows:
            for sql, answer in compiled.answers.items():
                marks.follow_answer(rows, self._tree(sql), answer)
            for statement in (*self._statements(compiled.queries), *hooks, *header):
                marks.follow_statement(rows, self._tree(statement.text))
        if key and not (rows and (marks.make_key_anew(rows, key, run_values) or marks.are_added_to(rows, key))):
            return Repeat.SAFE
        # A pre-hook has a say only if it fills a table that the rows come from.
        feeding = [
            each
            for each in hooks
            if each.action is Action.NOTHING or self._targets([each], *_WRITES) & read - {self._own}
        ]
        apart = [*self._statements(compiled.queries), *feeding, *header]
        if any(marks.keep_rows_out(tree) for tree in (rows, *(self._tree(each.text) for each in apart))):
            return Repeat.SAFE
        may_be_fetched = may_be_strict(compiled.sql, " ".join(compiled.queries))
        # A rehearsal has no answers and may not even parse, and a table may have no watermark yet to follow.
        has_answer = any(value != "None" for answer in compiled.answers.values() for row in answer for value in row)
        is_asked = self._own in self._filters(apart) or any(each.reads_last_partition(self._own[-1]) for each in apart)
        if may_be_fetched and is_asked and (compiled.is_rehearsed or (compiled.queries and not has_answer)):
            return Repeat.SAFE

        # Afterwards, only a hook that compares the table with itself can be taking out doubles.
        after = [self._statements(hook) for hook in compiled.post_hooks.values()]
        weeding = [each for hook in after if self._own in self._filters(hook) for each in hook]
        before = [*apart, *hooks, *self._statements(project_hooks())]
        if any(self._own in self._cleared_by(each) for each in (*before, *weeding)):
            return Repeat.SAFE
        fetched = self._filters(apart) if may_be_fetched else set()
        is_kept = any(self._keeps_watermark(each, before, read, fetched) for hook in after for each in hook)
        return Repeat.AFTER_HOOKS if is_kept else Repeat.UNSAFE

    def is_trimmed_by(self, project_hooks: Sequence[str]) -> bool:
        return self._own in self._targets(self._statements(project_hooks), Action.CLEARS)

    def _keeps_watermark(self, hook: Statement, before: list[Statement], read: set[Name], fetched: set[Name]) -> bool:
        """In another table, unless that is made anew or filled again before each run."""
        remade = self._targets([each for each in before if each.verb not in ("delete", "merge")], Action.CLEARS)
        kept = self._targets([hook], *_WRITES) - {self._own} - remade
        if kept & fetched or self._marks_in(kept).keep_rows_out(self._rows):
            return True
        is_emptied = self._cleared_by(hook) or (hook.verb == "delete" and self._own in self._filters([hook]))
        is_taken = is_emptied or (self._rows and sets_a_filter(self._tree(hook.text), self._rows))
        refilled = self._targets([each for each in before if each.verb != "create"], Action.ADDS, Action.CHANGES)
        return bool(is_taken and kept & read - refilled)

    def _cleared_by(self, statement: Statement) -> set[Name]:
        tables = self._targets([statement], Action.CLEARS)
        is_partial = tables and is_partial_delete(self._tree(statement.text), self._rows, self._loading.hooks)
        return set() if is_partial else tables

    def _whole(self, name: Name) -> Name:
        return whole_name(name, self._loading.home, self._dialect)

    def _statements(self, texts: Iterable[str]) -> list[Statement]:
        found = (each for sql in texts for each in effects(sql, self._dialect).statements or ())
        return [each for each in found if not each.is_housekeeping]

    def _filters(self, statements: Iterable[Statement]) -> set[Name]:
        return {self._whole(name) for each in statements for name in each.filters}

    def _targets(self, statements: Iterable[Statement], *actions: Action) -> set[Name]:
        return {self._whole(name) for each in statements for action, name in each.writes if action in actions}

    def _marks_in(self, tables: Collection[Name]) -> Marks:
        return Marks(
            lambda name: self._whole(name) in tables, self._own[-1] if self._own in tables else "", self._dialect
        )
