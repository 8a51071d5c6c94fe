"""Compares a pull request's table with production's. The warehouse sends back counts alone."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from runner.project.pull_request import RowChanges, TableChanges
from runner.warehouse import duckdb as duckdb_names
from runner.warehouse.bigquery import warehouse as bigquery_catalog

# Gives a query's one row, or None if the warehouse refuses it.
Ask = Callable[[str], Sequence[int] | None]
_NESTED = ("STRUCT", "ARRAY", "RECORD", "JSON", "GEOGRAPHY", "RANGE", "BYTES")
_ROWS = """
with sides as (
  select 0 as side, {key} as k, md5({values}) as h from {before}
  union all select 1, {key}, md5({values}) from {after}
), keyed as (
  select countif(side = 0) as a, countif(side = 1) as b,
    min(if(side = 0, h, null)) != min(if(side = 1, h, null))
    or max(if(side = 0, h, null)) != max(if(side = 1, h, null)) as differs
  from sides group by k
)
select sum(a), sum(b), sum(greatest(b - a, 0)), sum(greatest(a - b, 0)), countif(differs), countif(a > 1 or b > 1)
from keyed
"""


@dataclass(frozen=True)
class Side:
    relation: str
    # The type of each column, by name.
    columns: Mapping[str, str]


def compare(
    before: Side | None, after: Side, keys: Sequence[Sequence[str]], ignored: Collection[str], dialect: str, ask: Ask
) -> TableChanges:
    """The first of `keys` whose columns both sides have is used. `ignored` columns change with every build."""
    if before is None:
        rows = _count(after, ask)
        return TableChanges(is_new=True, rows_after=rows, is_incomplete=rows is None)
    old, new = ({name.lower(): kind for name, kind in side.columns.items()} for side in (before, after))
    common = [name for name in after.columns if name.lower() in old]
    retyped = {
        name: (old[name.lower()], new[name.lower()]) for name in common if old[name.lower()] != new[name.lower()]
    }

    def as_text(names: Sequence[str]) -> str:
        fields = []
        for at, name in enumerate(names):
            column = bigquery_catalog.quoted((name,)) if dialect == "bigquery" else duckdb_names.quoted(name)
            # 1, 1.00 and '1' are the same value of a column that was retyped.
            if name in retyped and not any(kind.upper().startswith(_NESTED) for kind in retyped[name]):
                text = f"cast({column} as string)"
                column = f"if(strpos({text}, '.') > 0, rtrim(rtrim({text}, '0'), '.'), {text})"
            fields.append(f"{column} as c{at}" if dialect == "bigquery" else f"c{at} := {column}")
        if dialect == "bigquery":
            return f"to_json_string(struct({', '.join(fields)}))"
        return f"to_json(struct_pack({', '.join(fields)}))::varchar"

    spelled = {name.lower(): name for name in common}
    key = next(([spelled[name] for name in key] for key in keys if all(name in spelled for name in key)), None)
    found = None
    if key:
        values = [name for name in common if name.lower() not in ignored or name in key]
        found = ask(
            _ROWS.format(key=as_text(key), values=as_text(values), before=before.relation, after=after.relation)
        )
    counts = tuple(found[:2]) if found else (_count(before, ask), _count(after, ask))
    return TableChanges(
        rows_before=counts[0],
        rows_after=counts[1],
        added_columns=[name for name in after.columns if name.lower() not in old],
        removed_columns=[name for name in before.columns if name.lower() not in new],
        retyped_columns=[(name, *kinds) for name, kinds in retyped.items()],
        rows=RowChanges(key, *found[2:]) if key and found else None,
        is_incomplete=None in counts or bool(key and not found),
    )


def _count(side: Side, ask: Ask) -> int | None:
    found = ask(f"select count(*) from {side.relation}")
    return found[0] if found else None
