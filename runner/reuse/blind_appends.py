"""What an incremental model's SQL does with its own table, as pure functions of its statements."""

from collections.abc import Sequence

from runner.sql import Name


def is_blind(
    table: Name, home: Name, first: Sequence[str], last: Sequence[str], project_hooks: Sequence[str], dialect: str
) -> bool:
    """For a model with no key: it never reads or clears its own table, so every run adds its rows again.

    `first` runs before its rows go in, with its own SQL, and `last` after. `home` completes a short name.
    """
    from runner.sql import effects
    from runner.sql.own_table import Table, clears, reads

    own = Table(*table[-2:])
    # dbt-bigquery declares this variable from the table itself.
    has_watermark = reads(first, own, dialect) or any("_dbt_max_partition" in sql for sql in first)
    # Afterwards, only a hook that compares the table with itself can be taking out doubles.
    weeding = [sql for sql in last if reads([sql], own, dialect)]
    is_cleared = clears([*first, *weeding, *project_hooks], own, dialect)
    written = {name[-1].lower() for sql in last for name in effects(sql, dialect).writes}
    keeps_watermark_elsewhere = bool(written) and any(
        name[-1].lower() in written for sql in first for name in effects(sql, dialect).tables
    )
    return not (has_watermark or is_cleared or keeps_watermark_elsewhere)


def reads_only_watermark(table: Name, home: Name, statements: Sequence[str], dialect: str) -> bool:
    """Each place that reads the table takes its greatest or its least value."""
    from runner.sql import own_table

    return own_table.reads_only_watermark(statements, own_table.Table(*table[-2:]), dialect)
