"""Whether a second run of an incremental model or a snapshot, on the same inputs, would add its rows again."""

from collections.abc import Callable, Collection, Iterable, Sequence

from runner.project.node import Compiled, Loading, Repeat
from runner.sql import Action, Name, Statement, effects, whole_name
from runner.sql.repeats import Marks, is_partial_delete, may_be_strict, tree_of


def repeat_of(
    loading: Loading,
    compiled: Compiled,
    project_hooks: Callable[[], Sequence[str]],
    dialect: str,
    run_values: Collection[str],
) -> Repeat:
    def whole(name: Name) -> Name:
        return whole_name(name, loading.home, dialect)

    def statements(texts: Iterable[str]) -> list[Statement]:
        found = (each for sql in texts for each in effects(sql, dialect).statements or ())
        return [each for each in found if not each.is_housekeeping]

    def filters(found: Iterable[Statement]) -> set[Name]:
        return {whole(name) for each in found for name in each.filters}

    def targets(found: Iterable[Statement], *actions: Action) -> set[Name]:
        return {whole(name) for each in found for action, name in each.writes if action in actions}

    def marks_in(tables: Collection[Name]) -> Marks:
        return Marks(lambda name: whole(name) in tables, own[-1], dialect)

    def is_partial(statement: Statement) -> bool:
        return is_partial_delete(tree_of(statement.text, dialect), rows)

    own, rows = whole(loading.table), tree_of(compiled.sql, dialect)
    if loading.key and not (rows and marks_in([own]).make_key_anew(rows, loading.key, run_values)):
        return Repeat.SAFE
    before, body = statements([*compiled.queries, *compiled.pre_hooks]), statements([compiled.sql])
    after = [statements(hook) for hook in compiled.post_hooks.values()]
    trees = [tree_of(each.text, dialect) for each in before]
    if any(map(marks_in([own]).keep_rows_out, [rows, *trees])):
        return Repeat.SAFE

    # Its Jinja, a hook or its header may fetch the watermark, and SQL that does not parse may have one anywhere.
    apart = [*before, *(body[:-1] if rows else body)]
    is_fetched = own in filters(apart) or any(each.reads_last_partition(own[-1]) for each in apart)
    if is_fetched and may_be_strict(compiled.sql):
        return Repeat.SAFE

    # Afterwards, only a hook that compares the table with itself can be taking out doubles.
    weeding = [each for hook in after if own in filters(hook) for each in hook]
    deletes = [
        each for each in (*before, *weeding, *statements(project_hooks())) if own in targets([each], Action.CLEARS)
    ]
    if not all(map(is_partial, deletes)):
        return Repeat.SAFE

    # A post-hook may keep the watermark in another table, but not in one that a pre-hook makes anew.
    moving = [each for hook in after for each in hook if own in filters([each]) or not is_partial(each)]
    kept = targets(moving, Action.ADDS, Action.CHANGES, Action.CLEARS) - {own}
    kept -= targets([each for each in before if each.verb not in ("delete", "merge")], Action.CLEARS)
    if rows and kept & filters(body[-1:]):
        return Repeat.UNSAFE if marks_in(kept).are_lax(rows) else Repeat.AFTER_HOOKS
    return Repeat.AFTER_HOOKS if kept & filters(apart) and may_be_strict(compiled.sql) else Repeat.UNSAFE
