"""What in a model's SQL keeps it from adding the same rows twice."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator

from sqlglot import exp
from sqlglot.errors import SqlglotError

from runner.sql import Name, effects, scope
from runner.sql.reader import MAX_CHARACTERS
from runner.sql.statements import divide, parse
from runner.sql.templates import code_of

_EARLIER = (exp.Sub, exp.DateSub, exp.TimestampSub, exp.DatetimeSub, exp.Neg)
_LATER = (exp.Add, exp.DateAdd, exp.TimestampAdd, exp.DatetimeAdd)
_AGES = (exp.Sub, exp.DateDiff, exp.TimestampDiff, exp.DatetimeDiff)
_UPPER_BOUNDS = (exp.LT, exp.LTE)
_FILTERS = ("where", "having", "qualify")
_DAY = re.compile(r"\d{4}-?\d\d")


def tree_of(sql: str, dialect: str) -> exp.Expr | None:
    """That of the last statement, if it can be parsed."""
    try:
        *_, (_, tokens) = divide(sql, dialect)
    except (SqlglotError, ValueError):
        return None
    return parse(tokens, sql, dialect) if len(sql) <= MAX_CHARACTERS else None


def may_be_strict(sql: str) -> bool:
    """For a watermark that is read apart from the rows: they are filtered, and not only by `>=` or `between`."""
    code = code_of(sql).lower()
    if re.search(r">=|\bbetween\b", code):
        return bool(re.search(r"(?<![<=-])>(?!=)|\bnot\s+(in|exists)\b", code))
    return not code.strip() or bool(re.search(r"\b(where|having|qualify|offset|on|except)\b", code))


class Marks:
    """Follows what a query takes from the tables that show how far a model has come: its own, as a rule."""

    def __init__(self, is_mark: Callable[[Name], bool], table: str, dialect: str) -> None:
        self._is_mark = is_mark
        self._table = table
        self._dialect = dialect
        self._guarded: dict[int, bool] = {}

    def keep_rows_out(self, query: exp.Expr | None) -> bool:
        """A strict watermark or an anti-join stands in the way of every row."""
        if query is None:
            return False
        if id(query) not in self._guarded:
            self._guarded[id(query)] = False  # A recursive CTE comes back here.
            self._guarded[id(query)] = self._is_guarded(query)
        return self._guarded[id(query)]

    def are_lax(self, query: exp.Expr) -> bool:
        comparisons = query.find_all(exp.GTE, exp.LTE, exp.Between)
        return any(self._reads_mark(self.trail(each)) for each in comparisons) and not self.keep_rows_out(query)

    def _is_guarded(self, query: exp.Expr) -> bool:
        if isinstance(query, exp.Union):
            return all(map(self.keep_rows_out, _branches(query)))
        if isinstance(query, exp.SetOperation):
            is_taken_away = isinstance(query, exp.Except) and self._has_mark(query.expression)
            return is_taken_away or self.keep_rows_out(query.this)
        if isinstance(query, exp.Table):
            return self.keep_rows_out(scope.cte_named_by(query, self._dialect))
        if not isinstance(query, exp.Select):
            inner = query.expression if isinstance(query, exp.Create | exp.Insert) else query.this
            return isinstance(inner, exp.Expr) and self.keep_rows_out(inner)
        joins = query.args.get("joins") or []
        inner = [join for join in joins if not join.side and join.kind != "ANTI"]
        conditions = [query.args[name].this for name in _FILTERS if query.args.get(name)]
        return (
            any(self._stops(each) for each in (*conditions, *(join.args.get("on") for join in inner)) if each)
            or any(join.kind == "ANTI" and self._has_mark(join.this) for join in joins)
            or any(self.keep_rows_out(each.this) for each in (query.args.get("from_"), *inner) if each)
            or bool(query.args.get("offset") and self._has_mark(query.args["offset"]))
        )

    def _stops(self, condition: exp.Expr) -> bool:
        if isinstance(condition, exp.Paren | exp.Coalesce):
            return self._stops(condition.this)
        if isinstance(condition, exp.And):
            return any(map(self._stops, condition.flatten()))
        if isinstance(condition, exp.Or):
            # As in `or watermark is null`.
            ways = [each for each in condition.flatten() if each.find(exp.Column, exp.Table)]
            return bool(ways) and all(map(self._stops, ways))
        if isinstance(condition, exp.In | exp.Exists):
            return any(map(self.keep_rows_out, condition.find_all(exp.Select)))
        if isinstance(condition, exp.GT | exp.GTE | exp.LT | exp.LTE | exp.EQ):
            return self._is_strict(condition)
        if isinstance(condition, exp.Not) and isinstance(condition.this, exp.Is):
            return False
        trail = self.trail(condition)
        if isinstance(condition, exp.Column):
            return any(self._is_strict(each) for each in trail if isinstance(each, exp.GT | exp.LT))
        return isinstance(condition, exp.Not | exp.Is | exp.NEQ | exp.NullSafeNEQ) and self._reads_mark(trail)

    def _is_strict(self, comparison: exp.Binary) -> bool:
        left, right = self.trail(comparison.left), self.trail(comparison.right)
        if self._reads_mark(left) == self._reads_mark(right):
            return False
        is_left = self._reads_mark(left)
        mark, rows = (left, right) if is_left else (right, left)
        if _any(mark, exp.Count) and not _any(rows, exp.Column):
            # As in `(select count(*) from t where ...) = 0`.
            return isinstance(comparison, (exp.EQ, *_UPPER_BOUNDS))
        takes_later = isinstance(comparison, exp.EQ) or isinstance(comparison, _UPPER_BOUNDS) == is_left
        if not takes_later:
            return isinstance(comparison, exp.GT | exp.LT) and _any(mark, exp.Min)
        is_beyond = isinstance(comparison, exp.GT | exp.LT) or _any(mark, _LATER)
        return is_beyond and not _any(mark, (*_EARLIER, exp.Min))

    def trail(self, expression: exp.Expr) -> list[exp.Expr]:
        """All that a value is computed from, through the select items that its columns name."""
        found, waiting = dict[int, exp.Expr](), [expression]
        while waiting:
            if id(node := waiting.pop()) not in found:
                found[id(node)] = node
                waiting += (child for child in node.iter_expressions() if child.arg_key not in _FILTERS)
                waiting += self._origins(node) if isinstance(node, exp.Column) else []
        return list(found.values())

    def _origins(self, column: exp.Column) -> list[exp.Expr]:
        select = column.parent_select
        while select and column.table and not _sources(select, column.table):
            select = select.parent_select
        return list(self._items(select, column.table, column.name.lower(), set())) if select else []

    def _items(self, select: exp.Select, row: str, name: str, seen: set[int]) -> Iterator[exp.Expr]:
        """Where the sources of a select get a column. Among several tables, one that is not named could be any."""
        sources = _sources(select, row)
        for source in sources:
            query = scope.cte_named_by(source, self._dialect) if isinstance(source, exp.Table) else source
            if query is None and len(sources) == 1:
                yield source
            elif query is not None and id(query) not in seen and isinstance(query.this, exp.Expr):
                seen.add(id(query))
                yield from self.outputs(query.this, name, seen)

    def outputs(self, query: exp.Expr, name: str, seen: set[int]) -> Iterator[exp.Expr]:
        for select in (branch for branch in _branches(query) if isinstance(branch, exp.Select)):
            yield from (item for item in select.expressions if item.output_name.lower() == name)
            for star in (item for item in select.expressions if item.is_star):
                yield from self._items(select, star.text("table"), name, seen)

    def _has_mark(self, query: exp.Expr) -> bool:
        return self._reads_mark(query.dfs())

    def _reads_mark(self, nodes: Iterable[exp.Expr]) -> bool:
        return any(map(self._is_marked, nodes))

    def _is_marked(self, node: exp.Expr) -> bool:
        if isinstance(node, exp.Column):
            return node.name == "_dbt_max_partition"
        if not isinstance(node, exp.Table):
            return False
        if cte := scope.cte_named_by(node, self._dialect):
            if "is_marked" not in cte.meta:
                cte.meta["is_marked"] = False
                cte.meta["is_marked"] = all(map(self._is_marked, tables := list(cte.find_all(exp.Table)))) and tables
            return bool(cte.meta["is_marked"])
        name = scope.name_of((part.name for part in node.parts), self._dialect)
        if ".".join(name).upper().endswith("INFORMATION_SCHEMA.PARTITIONS") and node.parent_select:
            return any(each.name == self._table for each in node.parent_select.find_all(exp.Literal))
        return self._is_mark(name)

    def make_key_anew(self, query: exp.Expr, key: Collection[str], run_values: Collection[str]) -> bool:
        """Its key is drawn at random, read off a clock or the run, or counted on from the rows that are there."""
        names = {word.lower() for part in key for word in re.findall(r"\w+", part)}
        trail = [node for name in names for item in self.outputs(query, name, set()) for node in self.trail(item)]
        if self._reads_mark(trail):
            # Otherwise it looks up the key that a row has already.
            return any(self._reads_mark(self.trail(node)) for node in trail if isinstance(node, exp.Max | exp.Count))
        leaves = [n for n in trail if isinstance(n, exp.Func | exp.Literal) and not n.find(exp.Column, exp.Select)]
        texts = [*key, *(leaf.sql(self._dialect) for leaf in leaves)]
        readings = (effects(f"select {text}", self._dialect, run_values=run_values) for text in set(texts))
        return any(each.impurity and not each.is_opaque for each in readings)


def is_partial_delete(statement: exp.Expr | None, rows: exp.Expr | None) -> bool:
    """It only takes out old rows, or rows of some other kind than the query `rows` gives."""
    where = statement.args.get("where") if isinstance(statement, exp.Delete) else None
    if where is None or not where.find(exp.Column):
        return False
    given = {literal.name for literal in rows.find_all(exp.Literal)} if rows else set()

    def may_match(predicate: exp.Expr) -> bool:
        if isinstance(predicate, exp.Is) or not predicate.find(exp.Column, exp.Select):
            return False
        if isinstance(predicate, exp.GT | exp.GTE | exp.LT | exp.LTE):
            lesser = predicate.left if isinstance(predicate, _UPPER_BOUNDS) else predicate.right
            greater = predicate.right if lesser is predicate.left else predicate.left
            is_age = isinstance(greater, _AGES) and greater.find(exp.Column) and not greater.this.find(exp.Column)
            return not is_age and (not lesser.find(exp.Column) or isinstance(lesser, exp.Subquery))
        values = list(predicate.iter_expressions())[1:]
        return not values or not all(
            isinstance(each, exp.Boolean) or (each.is_string and each.name not in given and not _DAY.match(each.name))
            for each in values
        )

    return not any(map(may_match, where.find_all(exp.Predicate)))


def _any(nodes: Iterable[exp.Expr], kinds: type | tuple[type, ...]) -> bool:
    return any(isinstance(node, kinds) for node in nodes)


def _sources(select: exp.Select, row: str) -> list[exp.Expr]:
    sources = [clause.this for clause in (select.args.get("from_"), *(select.args.get("joins") or ())) if clause]
    return [source for source in sources if not row or scope.row_name(source) == row.lower()]


def _branches(query: exp.Expr) -> Iterator[exp.Expr]:
    waiting = [query]
    while waiting:
        if isinstance(node := waiting.pop(), exp.Union | exp.Subquery):
            waiting += filter(None, (node.this, node.expression))
        else:
            yield node
