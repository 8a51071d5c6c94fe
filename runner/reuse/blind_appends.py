"""What an incremental model's SQL does with its own table, as pure functions of its statements."""

from collections.abc import Iterable, Sequence

from runner.sql import Action, Name, Statement, effects, whole_name


def is_blind(
    table: Name, home: Name, first: Sequence[str], last: Sequence[str], project_hooks: Sequence[str], dialect: str
) -> bool:
    """For a model with no key: it is not seen to read or clear its own table, so every run may add its rows again.

    `first` runs before its rows go in, with its own SQL, and `last` after. `home` completes a short name.
    """

    def statements(texts: Iterable[str]) -> list[Statement]:
        found = (each for sql in texts for each in effects(sql, dialect).statements or ())
        return [each for each in found if not each.is_housekeeping]

    def filters(found: list[Statement]) -> set[Name]:
        return {whole_name(name, home, dialect) for each in found for name in each.filters}

    def targets(found: list[Statement], *actions: Action) -> set[Name]:
        return {whole_name(name, home, dialect) for each in found for action, name in each.writes if action in actions}

    own, before, after = whole_name(table, home, dialect), statements(first), [statements([sql]) for sql in last]
    # A post-hook may keep the watermark in another table, but not in one that a pre-hook makes anew.
    marks = targets([each for hook in after for each in hook], Action.ADDS, Action.CHANGES, Action.CLEARS)
    marks = {own} | (marks - targets([each for each in before if each.verb not in ("delete", "merge")], Action.CLEARS))
    if marks & filters(before) or any(each.uses_last_partition for each in before):
        return False
    # Afterwards, only a hook that compares the table with itself can be taking out doubles.
    weeding = [each for hook in after if own in filters(hook) for each in hook]
    return own not in targets([*before, *weeding, *statements(project_hooks)], Action.CLEARS)


def reads_only_watermark(table: Name, home: Name, statements: Sequence[str], dialect: str) -> bool:
    """Each place that names the table takes its greatest or its least value."""
    found, own = [effects(sql, dialect) for sql in statements], whole_name(table, home, dialect)
    read = {whole_name(name, home, dialect) for each in found for name in each.tables}
    used = [name for each in found for name in each.writes.union(*(part.scans for part in each.statements or ()))]
    return own in read - {whole_name(name, home, dialect) for name in used} and not any(
        each.is_opaque for each in found
    )
