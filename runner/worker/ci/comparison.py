"""Compares a pull request's table with production's. The warehouse sends back counts alone."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from runner.project.node import Relation
from runner.project.plan import display_name
from runner.project.pull_request import RowChanges, TableChanges
from runner.protocol import LogLine
from runner.records import digest
from runner.warehouse.base import Sandbox
from runner.worker.engine.base import Failure, Move, Relocation
from runner.worker.ledger import Line
from runner.worker.observe import Observer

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


@dataclass(frozen=True)
class Comparer:
    relocation: Relocation
    sandbox: Sandbox
    observer: Observer
    line: Line
    audit_columns: list[str]

    def compare(self, unique_id: str, move: Move, earlier: TableChanges | None) -> TableChanges | None:
        """None if the pull request has no such table. What an earlier push found stands if nothing has moved."""

        def warn(failure: Failure) -> None:
            self.line.send(LogLine("WARNING", f"{display_name(unique_id)} could not be compared. {failure}"))

        def ask(sql: str) -> Sequence[int] | None:
            try:
                return self.relocation.row(sql)
            except Failure as failure:
                warn(failure)
                return None

        places, keys = (move.production, move.own), self.relocation.keys_of(unique_id)
        tables = [Relation(self.observer.warehouse.resolve(place.name)) for place in places]
        reach = self.observer.stamps.reach(tables)
        is_new, is_absent = (reach.relations[table].kind == "missing" for table in tables)
        if is_absent:
            return None
        found, ignored = reach.relations.values(), sorted(name.lower() for name in self.audit_columns)
        is_steady = not (reach.impurity or reach.zones or any(each.doubt for each in found))
        inputs = digest([[each.stamp for each in found], keys, ignored]) if is_steady else ""
        if earlier and inputs and earlier.inputs == inputs and not earlier.is_incomplete:
            return earlier
        with self.relocation.querying_for(unique_id):
            try:
                sides = [Side(place.quoted, self.relocation.columns(place)) for place in places[is_new:]]
            except Failure as failure:
                warn(failure)
                return TableChanges(is_new=is_new, is_incomplete=True)
            return replace(
                _compare(None if is_new else sides[0], sides[-1], keys, ignored, self.sandbox, ask), inputs=inputs
            )


def _compare(
    before: Side | None,
    after: Side,
    keys: Sequence[Sequence[str]],
    ignored: Collection[str],
    sandbox: Sandbox,
    ask: Ask,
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
        for name in names:
            column = sandbox.quoted(name)
            # 1, 1.00 and '1' are the same value of a column that was retyped.
            if name in retyped and not any(kind.upper().startswith(_NESTED) for kind in retyped[name]):
                text = f"cast({column} as string)"
                column = f"if(strpos({text}, '.') > 0, rtrim(rtrim({text}, '0'), '.'), {text})"
            fields.append(column)
        return sandbox.row_as_text(fields)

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
