"""What in a model's SQL keeps it from adding the same rows twice."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from sqlglot import exp
from sqlglot.errors import SqlglotError

from runner.sql import Name, code_of, effects, scope
from runner.sql.reader import MAX_CHARACTERS
from runner.sql.statements import divide, parse

_EARLIER = (exp.Sub, exp.DateSub, exp.TimestampSub, exp.DatetimeSub, exp.Neg, exp.Least, exp.Min)
_LATER = (exp.Add, exp.DateAdd, exp.TimestampAdd, exp.DatetimeAdd)
_AGES = (exp.Sub, exp.DateDiff, exp.TimestampDiff, exp.DatetimeDiff)
_COARSE = (exp.Date, exp.DateTrunc, exp.TimestampTrunc, exp.DatetimeTrunc, exp.TimeToStr, exp.Extract, exp.Year)
_SERIES = (exp.GenerateSeries, exp.GenerateDateArray, exp.GenerateTimestampArray)
_UPPER_BOUNDS = (exp.LT, exp.LTE)
_OPPOSITES: dict[type, type] = {exp.GT: exp.LTE, exp.GTE: exp.LT, exp.LT: exp.GTE, exp.LTE: exp.GT}
_TIME = re.compile(r"(\d{4}-\d\d-\d\d)(?:[ T]([\d:.]+))?")
_FILTERS = ("where", "having", "qualify")


def tree_of(sql: str, dialect: str) -> exp.Expr | None:
    """That of the last statement, if it can be parsed."""
    try:
        *_, (_, tokens) = divide(sql, dialect)
    except (SqlglotError, ValueError):
        return None
    return parse(tokens, sql, dialect) if len(sql) <= MAX_CHARACTERS else None


def may_be_strict(sql: str, fetching: str) -> bool:
    """For a watermark that is not known yet: the rows are filtered, and not only by `>=` the watermark itself."""
    code = code_of(sql).lower()
    if re.search(r">=|\bbetween\b", code) and not re.search(r"(?i)\+|_add\b", fetching):
        return bool(re.search(r"(?<![<=-])>(?!=)|\bnot\s+(in|exists)\b", code))
    return not code.strip() or bool(re.search(r"\b(where|having|qualify|offset|on|except)\b", code))


class Marks:
    """Follows what a query takes from the tables that show how far a model has come: its own, as a rule."""

    def __init__(self, is_mark: Callable[[Name], bool], table: str, dialect: str) -> None:
        self._is_mark = is_mark
        self._table = table
        self._dialect = dialect
        self._guarded: dict[int, bool] = {}
        self._marked: dict[int, bool] = {}
        # By its id, each literal, variable or table that was filled before the query: what it was computed from.
        self._fetched: dict[int, exp.Expr] = {}
        # The literals among those that have lost the end of their time.
        self._cut: set[int] = set()

    def follow_answer(self, rows: exp.Expr, query: exp.Expr | None, answer: Sequence[Sequence[str]]) -> None:
        """Find in `rows` the values that Jinja has fetched."""
        if not (isinstance(query, exp.Query) and self._has_mark(query)):
            return
        for item, values in zip(query.selects, zip(*answer, strict=True), strict=False):
            origin, exact = item if self._is_from_mark(item) else query, set(map(_spelled, values))
            days = {value[:10] for value in exact if _TIME.match(value)}
            for literal in rows.find_all(exp.Literal):
                text = _spelled(literal.name)
                is_cut = text not in exact and text[:10] in days and any(value.startswith(text) for value in exact)
                self._fetched |= {id(literal): origin} if text in exact or is_cut else {}
                self._cut.update([id(literal)] if is_cut else ())

    def follow_statement(self, rows: exp.Expr, statement: exp.Expr | None) -> None:
        """Find in `rows` the variables that an earlier statement sets, or the table that it makes."""
        for item in statement.find_all(exp.DeclareItem, exp.SetItem, exp.Create) if statement else ():
            if isinstance(item, exp.Create):
                made = item.find(exp.Table)
                value, names = item.expression, [made] if made else []
            elif isinstance(item, exp.SetItem):
                value, names = item, item.this.this.find_all(exp.Identifier) if isinstance(item.this, exp.EQ) else []
            else:
                value, names = item, item.this
            if value and self._has_mark(value):
                kinds = (exp.Table,) if isinstance(item, exp.Create) else (exp.Column, exp.Literal)
                called = {each.name.lower() for each in names}
                used = (
                    each for each in rows.find_all(*kinds) if each.name.lower() in called and not each.text("table")
                )
                self._fetched |= dict.fromkeys(map(id, used), value)

    def keep_rows_out(self, query: exp.Expr | None) -> bool:
        """A strict watermark or an anti-join stands in the way of every row."""
        if query is None:
            return False
        if id(query) not in self._guarded:
            self._guarded[id(query)] = False  # A recursive CTE comes back here.
            self._guarded[id(query)] = self._is_guarded(query)
        return self._guarded[id(query)]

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
        outer = [join for join in joins if join.side in ("RIGHT", "FULL")]
        is_right = any(join.side == "RIGHT" for join in outer)
        conditions = [query.args[name].this for name in _FILTERS if query.args.get(name)]
        origins = [query.args["from_"], *outer] if query.args.get("from_") and not is_right else []
        return (
            any(self._stops(each) for each in (*conditions, *(join.args.get("on") for join in inner)) if each)
            or any(join.kind == "ANTI" and self._has_mark(join.this) for join in joins)
            or any(self.keep_rows_out(each.this) for each in (*inner, *(outer[-1:] if is_right else ())))
            or bool(origins and all(self.keep_rows_out(each.this) for each in origins))
            or bool(query.args.get("limit") and query.args["limit"].text("expression") == "0")
            or bool(query.args.get("offset") and self._is_from_mark(query.args["offset"]))
        )

    def _stops(self, condition: exp.Expr) -> bool:
        if isinstance(condition, exp.Paren | exp.Coalesce):
            return self._stops(condition.this)
        if not condition.find(exp.Column, exp.Table, exp.Func):
            # As in `where 1 = 0`, for a table that only hooks fill.
            return condition == exp.false() or (isinstance(condition, exp.EQ) and condition.left != condition.right)
        if isinstance(condition, exp.And):
            return any(map(self._stops, condition.flatten()))
        if isinstance(condition, exp.Or):
            # As in `or watermark is null`.
            return all(map(self._stops, condition.flatten()))
        if isinstance(condition, exp.In | exp.Exists):
            return any(map(self.keep_rows_out, condition.find_all(exp.Select)))
        if isinstance(condition, exp.Between):
            return self._is_beyond(condition.this, condition.args["low"], is_strict=False)
        if isinstance(condition, exp.GT | exp.GTE | exp.LT | exp.LTE | exp.EQ):
            return self._compares_strictly(condition, type(condition))
        if isinstance(condition, exp.Column):
            return any(map(self._stops, self._aliased(condition)))
        if isinstance(condition, exp.Is):
            return self._is_absent(condition.this) if condition.expression == exp.null() else False
        if isinstance(condition, exp.NEQ | exp.NullSafeNEQ):
            return self._has_changed(condition)
        return isinstance(condition, exp.Not) and self._holds_for_own(condition.this)

    def _holds_for_own(self, condition: exp.Expr) -> bool:
        """It is true of every row that the table has."""
        if isinstance(condition, exp.Paren | exp.Coalesce):
            return self._holds_for_own(condition.this)
        if isinstance(condition, exp.Column):
            return any(map(self._holds_for_own, self._aliased(condition)))
        if isinstance(condition, exp.GT | exp.GTE | exp.LT | exp.LTE):
            return self._compares_strictly(condition, _OPPOSITES[type(condition)])
        if isinstance(condition, exp.Not):
            return self._stops(condition.this)
        return isinstance(condition, exp.In | exp.Exists) and self._is_from_mark(condition)

    def _aliased(self, column: exp.Column) -> list[exp.Expr]:
        return [item.unalias() for item in self._origins(column) if isinstance(item, exp.Alias)]

    def _is_absent(self, value: exp.Expr) -> bool:
        """Null here means that the table has no such row. In any other column, a row that it has may hold null."""
        trail = self.trail(value)
        constants = (each for each in trail if isinstance(each, exp.Alias) and not each.find(exp.Column, exp.Null))
        if any(each.parent_select and self._is_of_marks(each.parent_select) for each in constants):
            return True
        columns = (each for each in trail if isinstance(each, exp.Column) and self._is_from_mark(each))
        return self._reads_mark(trail) and (_any(trail, exp.AggFunc) or any(map(_is_joined_on, columns)))

    def _has_changed(self, comparison: exp.Expr) -> bool:
        """A row is compared with its latest version. An older one would differ from it for ever."""
        picks = (each.parent_select for each in comparison.root().find_all(exp.Window, exp.ArgMax))
        return self._is_from_mark(comparison) and any(map(self._is_of_marks, filter(None, picks)))

    def _is_of_marks(self, select: exp.Select) -> bool:
        sources = _sources(select, "")
        return bool(sources) and all(map(self._has_mark, sources))

    def _compares_strictly(self, comparison: exp.Binary, kind: type) -> bool:
        rows, mark = comparison.left, comparison.right
        if is_turned := self._is_from_mark(rows):
            rows, mark = mark, rows
        if _any(self.trail(mark), exp.Count) and isinstance(rows, exp.Literal):
            # As in `(select count(*) from t where ...) = 0`.
            return self._is_from_mark(mark) and kind in (exp.EQ, *_UPPER_BOUNDS)
        is_strict = kind in (exp.GT, exp.LT)
        if kind is exp.EQ or (kind in _UPPER_BOUNDS) == is_turned:
            return self._is_beyond(rows, mark, is_strict)
        return is_strict and self._is_from_mark(mark) and _any(self.trail(mark), exp.Min)

    def _is_beyond(self, rows: exp.Expr, mark: exp.Expr, is_strict: bool) -> bool:
        """`rows >= mark`, or `>`, holds for no row that the table has."""
        trail, own = self.trail(mark, only_marks=True), list(rows.dfs())
        if not self._reads_mark(trail) or self._is_from_mark(rows) or not rows.find(exp.Column) or _any(own, _LATER):
            return False
        if _any(trail, _EARLIER) or any(isinstance(node, exp.Literal) and node.name[:1] == "-" for node in trail):
            return False
        # A time is later than the start of its own day.
        is_same_column = isinstance(rows, exp.Column) and any(
            isinstance(node, exp.Max) and node.this.name.lower() == rows.name.lower() for node in trail
        )
        is_coarse = _is_coarse(trail) or not self._cut.isdisjoint(map(id, trail))
        return _any(trail, _LATER) or (is_strict and not (is_same_column and is_coarse))

    def _is_from_mark(self, expression: exp.Expr) -> bool:
        return self._reads_mark(self.trail(expression))

    def trail(self, expression: exp.Expr, only_marks: bool = False) -> list[exp.Expr]:
        """All that a value is computed from, through the select items that its columns name.

        With `only_marks` it leaves out a default for an empty table, and a floor.
        """
        found, waiting = dict[int, exp.Expr](), [expression]
        while waiting:
            if id(node := waiting.pop()) in found:
                continue
            found[id(node)] = node
            children = [child for child in node.iter_expressions() if child.arg_key not in _FILTERS]
            is_choice = only_marks and isinstance(node, exp.Coalesce | exp.Greatest)
            waiting += filter(self._is_from_mark, children) if is_choice else children
            if id(node) in self._fetched:
                waiting.append(self._fetched[id(node)])
            elif isinstance(node, exp.Column):
                waiting += self._origins(node)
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
            tables = [each for each in cte.find_all(exp.Table) if each is not node]
            if id(cte) not in self._marked:
                self._marked[id(cte)] = False
                self._marked[id(cte)] = bool(tables) and all(map(self._is_marked, tables))
            return self._marked[id(cte)]
        name = scope.name_of((part.name for part in node.parts), self._dialect)
        if ".".join(name).upper().endswith("INFORMATION_SCHEMA.PARTITIONS") and node.parent_select:
            return any(each.name == self._table for each in node.parent_select.find_all(exp.Literal))
        return self._is_mark(name)

    def are_added_to(self, query: exp.Expr, key: Collection[str]) -> bool:
        """It adds to what a column holds already, as a running total does, and no filter goes by the table."""
        selects = list(query.find_all(exp.Select))
        conditions = (select.args[name].this for select in selects for name in _FILTERS if select.args.get(name))
        if any(map(self.keep_rows_out, selects)) or any(
            each.find(exp.Subquery) and self._has_mark(each) for each in conditions
        ):
            return False
        names = {item.output_name.lower() for select in selects for item in select.expressions} - {"", *key}
        return any(
            column.name.lower() == name and self._is_from_mark(column)
            for name in names
            for item in self.outputs(query, name, set())
            for node in self.trail(item)
            if isinstance(node, exp.Add | exp.Sum)
            for column in node.find_all(exp.Column)
            # That only numbers its loads.
            if not isinstance(column.parent, exp.Max)
        )

    def make_key_anew(self, query: exp.Expr, key: Collection[str], run_values: Collection[str]) -> bool:
        """Its key is drawn at random, read off a clock or the run, or counted on from the rows that are there."""
        names = {word.lower() for part in key for word in re.findall(r"\w+", part)}
        trail = [node for name in names for item in self.outputs(query, name, set()) for node in self.trail(item)]
        if self._reads_mark(trail):
            # Otherwise it looks up the key that a row has already.
            is_counted_on = any(self._is_from_mark(node) for node in trail if isinstance(node, exp.Max | exp.Count))
            return is_counted_on and _any(trail, exp.Add) and not _any(trail, _SERIES)
        leaves = [n for n in trail if isinstance(n, exp.Func | exp.Literal) and not n.find(exp.Column, exp.Select)]
        texts = {*key, *(leaf.sql(self._dialect) for leaf in leaves)}
        readings = (effects(f"select {text}", self._dialect, run_values=run_values) for text in texts)
        # A day or a month that is read off the clock comes out the same in a retry.
        return any(
            each.impurity and not (each.is_opaque or (each.reads_clock and _is_coarse(trail))) for each in readings
        )


def is_partial_delete(statement: exp.Expr | None, rows: exp.Expr | None, written: str) -> bool:
    """It takes out old rows, or some other kind than the query `rows` gives. `written` is its fixed text."""
    where = statement.args.get("where") if isinstance(statement, exp.Delete) else None
    if statement is None or where is None or not where.find(exp.Column):
        return False
    tables = {each.name.lower() for query in (rows, statement.this) if query for each in query.find_all(exp.Table)}
    given = set(rows.find_all(exp.Literal, exp.Predicate)) if rows else set()

    def is_like_rows(node: exp.Expr) -> bool:
        """The model has it too, or Jinja has computed it."""
        if isinstance(node, exp.Table):
            return node.name.lower() in tables
        return node in given or (isinstance(node, exp.Literal) and node.name not in written)

    def may_match(predicate: exp.Expr) -> bool:
        if predicate in given:
            return True
        if isinstance(predicate, exp.Is | exp.Like) or isinstance(predicate.parent, exp.Not):
            return False
        if isinstance(predicate, exp.GT | exp.GTE | exp.LT | exp.LTE):
            lesser, greater = predicate.left, predicate.right
            lesser, greater = (lesser, greater) if isinstance(predicate, _UPPER_BOUNDS) else (greater, lesser)
            if _is_age(lesser) or _is_age(greater):
                return _is_age(lesser)
            if lesser.find(exp.Column) and not lesser.find(exp.Select):
                return False
        values = list(predicate.find_all(*((exp.Table,) if predicate.find(exp.Table) else (exp.Literal, exp.Boolean))))
        has_clock = predicate.find(exp.CurrentDate, exp.CurrentTimestamp)
        return bool(has_clock) or not (values and rows) or any(map(is_like_rows, values))

    return not any(map(may_match, where.find_all(exp.Predicate)))


def sets_a_filter(statement: exp.Expr | None, rows: exp.Expr) -> bool:
    """It is an update of a column by which the query chooses its rows, such as a flag that a row is done."""
    if not isinstance(statement, exp.Update):
        return False
    assigned = {each.left.name.lower() for each in statement.expressions}
    readers = (table.parent_select for table in rows.find_all(exp.Table) if table.name == statement.this.name)
    conditions = [select.args["where"] for select in readers if select and select.args.get("where")]
    return any(column.name.lower() in assigned for where in conditions for column in where.find_all(exp.Column))


def _spelled(value: str) -> str:
    """A time without its zone and the zeros at its end, so that a shorter one is a prefix."""
    found = _TIME.match(value)
    return f"{found[1]} {found[2] or ''}".rstrip("0:.").rstrip() if found else value


def _is_joined_on(column: exp.Column) -> bool:
    joins = column.parent_select.args.get("joins") or () if column.parent_select else ()
    equal = (each for join in joins if join.args.get("on") for each in join.args["on"].find_all(exp.EQ))
    used = (each for join in joins for each in join.args.get("using") or ())
    compared = (each for pair in equal for each in pair.find_all(exp.Column) if column.table in ("", each.table))
    return any(each.name.lower() == column.name.lower() for each in (*used, *compared))


def _is_age(value: exp.Expr) -> bool:
    return isinstance(value, _AGES) and bool(value.find(exp.Column)) and not value.find(exp.Select)


def _is_coarse(trail: Iterable[exp.Expr]) -> bool:
    return any(isinstance(node, _COARSE) or (isinstance(node, exp.Cast) and node.to.is_type("date")) for node in trail)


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
