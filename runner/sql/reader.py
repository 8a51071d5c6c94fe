"""Goes through each statement's tree: what it reads and writes, and whether the same inputs give the same rows."""

import logging
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from itertools import pairwise

from sqlglot import Dialect, exp
from sqlglot.tokenizer_core import Token, TokenType

from runner.sql import FILE, Action, Effects, Name, Statement, code_of, scope, vocabulary
from runner.sql.audit import AuditColumns
from runner.sql.statements import divide, is_string, parse
from runner.sql.templates import NAME, writes_in

# Longer SQL is opaque, and is not parsed: that would take seconds.
MAX_CHARACTERS = 500_000

_ROW_CHANGES = (exp.Insert, exp.Update, exp.Delete, exp.Merge, exp.TruncateTable)
_DEFINITIONS = (exp.Create, exp.Drop, exp.Alter)
_RANKING = exp.Window | exp.Order | exp.Limit | exp.Fetch | exp.Exists | exp.All | exp.Except
_ADDING = exp.Sum | exp.Count | exp.CountIf | exp.Avg
_ROUTINE_KINDS = ("FUNCTION", "MACRO")
_EXPIRY = re.compile(r"expiration|staleness", re.IGNORECASE)
_RUN_TIME = re.compile(r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d")
_READ = re.compile(
    rf"(?i)[()]|(?:(?:,\s*+|\b(?:from|join|using|table|copy)\s+)(?!files\s*\(){NAME}|\b(?:select|from|where)\b)"
)
_UNREADABLE = "has SQL that the runner cannot follow"

# sqlglot's warnings quote the SQL, which can hold a secret.
logging.getLogger("sqlglot").setLevel(logging.ERROR)


@dataclass(frozen=True)
class _Cause:
    """One reason why the same inputs can give another result."""

    reason: str
    is_clock: bool = False
    is_opaque: bool = False
    # Set only where an audit column may forgive it.
    node: exp.Expr | None = None
    # The literal that holds a value of the run.
    literal: Token | None = None


class Reader:
    def __init__(self, sql: str, dialect: str, run_values: Collection[str]) -> None:
        self._sql = self._text = sql
        self._dialect = dialect
        self._run_values = sorted(filter(None, run_values), key=len, reverse=True)
        self._tables: set[Name] = set()
        self._routines: set[Name] = set()
        self._inserts: set[Name] = set()
        self._rewrites: set[Name] = set()
        self._defines: set[Name] = set()
        self._temporary_functions: set[str] = set()
        self._ranked: set[Name] = set()
        # Each `current_date`, with its zone.
        self._dates: list[tuple[str, exp.Expr]] = []
        self._causes: list[_Cause] = []
        self._statement = Statement(sql, "", Action.UNKNOWN)

    def read(self, audit_columns: Collection[str]) -> Effects:
        statements, candidates = None, frozenset[str]()
        try:
            pieces, tree = list(divide(self._sql, self._dialect)), None
            statements = tuple(statement for statement, _ in pieces)
            for self._statement, tokens in pieces:
                tree = self._read_statement(tokens)
            # Only the last statement gives the output.
            if isinstance(tree, exp.Query) and (self._causes or self._dates):
                audit = AuditColumns(tree, tokens, self._dialect)
                candidates = self._forgive(audit, {name.lower() for name in audit_columns})
        except Exception:
            self._give_up(self._sql)
        # The reason to give is the one that is hardest to be rid of.
        worst = max(self._causes, key=lambda cause: (cause.is_opaque, cause.node is None), default=None)
        return Effects(
            text=self._text,
            tables=frozenset(self._tables),
            routines=frozenset(self._routines),
            writes=frozenset(self._inserts | self._rewrites),
            inserts=frozenset(self._inserts - self._rewrites),
            defines=frozenset(self._defines),
            ranked=frozenset(self._ranked),
            zones=frozenset(zone for zone, _ in self._dates),
            impurity=worst.reason if worst else None,
            reads_clock=any(cause.is_clock for cause in self._causes),
            holds_run_value=any(cause.literal for cause in self._causes),
            is_opaque=any(cause.is_opaque for cause in self._causes),
            audit_candidates=candidates,
            statements=statements,
        )

    def _impure(self, reason: str, is_opaque: bool = False) -> None:
        self._causes.append(_Cause(reason, is_opaque=is_opaque))

    def _clock(self, name: str, node: exp.Expr) -> None:
        if (zone := _zone_of_date_from(node, name)) is not None:
            self._dates.append((zone, node))
        else:
            self._causes.append(_Cause(f"calls {name}", is_clock=True, node=node))

    def _write(self, name: Name, action: Action) -> None:
        (self._inserts if action is Action.ADDS else self._rewrites).add(name)
        self._statement.writes.add((action, name))

    def _read_statement(self, tokens: list[Token]) -> exp.Expr | None:
        statement, tree = self._statement, None
        if statement.is_housekeeping:
            if any(after.token_type is TokenType.EQ and _EXPIRY.search(name.text) for name, after in pairwise(tokens)):
                self._impure("sets an expiry or a staleness")
        else:
            if statement.action in (Action.ADDS, Action.CLEARS, Action.CHANGES):
                self._write(statement.target, statement.action)
            if statement.action is Action.DEFINES:
                self._defines.add(statement.target)
            if statement.renamed_to:
                self._write(statement.renamed_to, Action.CHANGES)
            if len(self._sql) > MAX_CHARACTERS:
                self._impure(f"has more than {MAX_CHARACTERS:,} characters of SQL", is_opaque=True)
            else:
                tree = parse(tokens, self._sql, self._dialect)
            if tree is None or not self._follow(tree, tokens) or not Dialect.get(self._dialect):
                self._give_up(statement.text)
        # This goes by tokens, since sqlglot folds some literals into other nodes.
        holders = [
            each for each in tokens if any(value in each.text for value in self._run_values) and _is_literal(each)
        ]
        nodes = tree.find_all(exp.Literal, exp.RawString, exp.ByteString) if tree and holders else ()
        literals = {node.meta.get("start"): node for node in nodes}
        for token in holders:
            is_clock, node = bool(_RUN_TIME.search(token.text)), literals.get(token.start)
            self._causes.append(_Cause("holds the id or the time of the run", is_clock, node=node, literal=token))
        return tree

    def _give_up(self, text: str) -> None:
        """Marks the SQL opaque, and notes the names that stand where tables do. They may be too many or too few."""

        def name(found: re.Match[str]) -> Name:
            return scope.name_of([re.sub(r'[`"]', "", found["name"])], "bigquery")

        code = code_of(text)
        is_clock = not (vocabulary.CLOCKS | {"current_date"}).isdisjoint(re.findall(r"\w+", code.lower()))
        self._causes.append(_Cause(_UNREADABLE, is_clock, is_opaque=True))
        written, depth, is_in_output = set(), 0, False
        for action, found in writes_in(code):
            self._write(name(found), action)
            written.add(found.start("name"))
        for found in _READ.finditer(code):
            depth += (found[0] == "(") - (found[0] == ")")
            if depth == 0 and found[0][0] not in "),":
                is_in_output = found[0].lower() == "select"
            if found["name"] and found.start("name") not in written:
                # What follows a comma is more often a column.
                self._tables.update([] if found[0][0] == "," else [name(found)])
                # A dotted name is no common table's, and a subquery among the output columns keeps no row out.
                if len(name(found)) > 1 and not is_in_output and not found[0].lower().startswith("copy"):
                    self._statement.filters.add(name(found))

    def _forgive(self, audit: AuditColumns, declared: set[str]) -> frozenset[str]:
        """Drops the causes that only reach the declared audit columns. Returns the columns that hold all the rest."""
        kept, parts, end = [], [], 0
        for cause in self._causes:
            if not audit.holding(cause.node, declared):
                kept.append(cause)
            elif token := cause.literal:
                parts += [self._sql[end : token.start], self._blank(self._sql[token.start : token.end + 1])]
                end = token.end + 1
        self._dates = [(zone, node) for zone, node in self._dates if not audit.holding(node, declared)]
        holders = [audit.holding(cause.node) for cause in kept]
        self._causes, self._text = kept, "".join(parts) + self._sql[end:]
        return frozenset(filter(None, holders)) if all(holders) else frozenset()

    def _blank(self, literal: str) -> str:
        """The rest of the literal stays, so that an edit to it shows."""
        for value in self._run_values:
            if _RUN_TIME.fullmatch(value):
                literal = re.sub(re.escape(value) + r"(:\d\d(\.\d+)?)?", f"<run date{value[10]}time>", literal)
            else:
                literal = literal.replace(value, "<run id>")
        return literal

    def _follow(self, tree: exp.Expr, tokens: list[Token]) -> bool:
        """False if the statement, or some of it, cannot be followed."""
        if not _can_follow(tree, tokens):
            return False
        kinds: Counter[type] = Counter()
        ranking: dict[int, exp.Expr] = {}
        for node in tree.dfs():
            kinds[type(node)] += 1
            self._visit(node)
            if _ranks(node):
                query = node if isinstance(node, exp.Predicate | exp.Query) else node.find_ancestor(exp.Query) or tree
                ranking[id(query)] = query
        tables = (each for query in ranking.values() for each in query.find_all(exp.Table))
        self._ranked.update(self._name(t.parts) if isinstance(t.this, exp.Identifier) else (t.key,) for t in tables)
        if isinstance(tree, exp.Create) and tree.kind in _ROUTINE_KINDS:
            self._define(tree)
        # sqlglot drops an argument that it does not expect, and a pipe's ORDER BY when another follows.
        words = Counter(token.token_type for token in tokens)
        if words[TokenType.PIPE_GT] and words[TokenType.ORDER_BY] > kinds[exp.Order] + kinds[exp.Window]:
            return False
        return words[TokenType.SELECT] <= kinds[exp.Select]

    def _define(self, create: exp.Create) -> None:
        parts = self._name(create.this.find(exp.Table).parts)
        name = ".".join(parts)
        if (language := create.find(exp.LanguageProperty)) and language.name.lower() != "sql":
            self._impure(f"defines {name}, which is not written in SQL")
        if create.find(exp.TemporaryProperty):
            self._temporary_functions.add(name.lower())
        else:
            self._defines.add(parts)
            self._impure(f"creates the routine {name}")

    def _visit(self, node: exp.Expr) -> None:
        kind = type(node).__name__
        if isinstance(node, exp.Column):
            self._column(node)
        elif isinstance(node, exp.Table):
            self._table(node)
        elif isinstance(node, exp.Anonymous):
            self._call(self._called_name(node), node)
        elif isinstance(node, exp.CurrentDate) and (node.this is None or node.this.is_string):
            self._dates.append((node.this.name if node.this else "", node))
        elif isinstance(node, exp.CurrentDate):
            self._clock("current_date with a zone that is not a literal", node)
        elif kind in vocabulary.CLOCK_KINDS:
            self._clock(self._label(node), node)
        elif node.key not in vocabulary.PURE_KINDS:
            usual = f"{'calls' if isinstance(node, exp.Func) else 'uses'} {self._label(node)}"
            self._impure(vocabulary.REASONS.get(kind, usual), is_opaque=kind in vocabulary.OPAQUE_KINDS)
        elif isinstance(node, exp.Func) and not isinstance(node, exp.Unnest):
            self._known_function(node)
        elif isinstance(node, exp.Property) and _EXPIRY.search(node.name):
            self._impure("sets an expiry or a staleness")
        elif (isinstance(node, exp.DataType) and node.this is exp.DataType.Type.USERDEFINED) or (
            isinstance(node.parent, exp.Pivot) and node.args.get("field")
        ):
            self._impure("uses a type that is defined elsewhere")

    def _column(self, column: exp.Column) -> None:
        name = "" if column.args.get("table") else column.name.lower()
        # DuckDB falls back on the function when there is no such column, even for a name in quotes.
        if name == "current_date":
            self._dates.append(("", column))
        elif name in vocabulary.CLOCKS and name.startswith(("current_", "localtime")):
            self._clock(name, column)
        elif name in vocabulary.BARE_SESSION_VALUES and self._dialect != "bigquery":
            self._impure(f"may call {name}")
        elif name == "_dbt_max_partition":
            self._impure(f"uses the variable {name}")

    def _table(self, table: exp.Table) -> None:
        if isinstance(table.this, exp.Func) or isinstance(table.parent, exp.UserDefinedFunction | exp.AlterRename):
            return
        name, spelling = self._name(table.parts), self._spelling(table.this)
        if isinstance(table.this, exp.Dot) and isinstance(table.this.expression, exp.Func):
            self._impure("calls a table function with too long a name", is_opaque=True)
        elif _is_target(table):
            self._write(name, self._statement.action)
        elif scope.cte_named_by(table, self._dialect) or (self._dialect == "bigquery" and scope.is_array_path(table)):
            return
        elif self._dialect == "duckdb" and (spelling.endswith("'") or (len(name) < 3 and FILE.search(".".join(name)))):
            self._impure("reads a file", is_opaque=True)
        else:
            self._tables.add(name)
            if not _only_reports(table):
                self._statement.filters.add(name)
            # sqlglot takes `(table x)` and `(describe x)` for a table with an alias.
            if spelling in ("table", "describe", "summarize", "show"):
                self._impure(_UNREADABLE, is_opaque=True)

    def _known_function(self, node: exp.Func) -> None:
        if isinstance(node, exp.Cast):
            is_moment = node.this.is_string and node.name.lower() in ("now", "today", "tomorrow", "yesterday")
            if is_moment and node.to.is_type(*node.to.TEMPORAL_TYPES):
                self._clock(node.name.lower(), node)
        elif isinstance(node.parent, exp.Table) and node.arg_key == "this":
            self._call((*scope.qualifier(node.parent), self._label(node)), node)
        # DuckDB has neither `initcap` nor `normalize`, and sqlglot keeps no place for them.
        elif self._dialect == "duckdb" and (self._called_as(node) or isinstance(node, exp.Initcap | exp.Normalize)):
            self._call((self._label(node),), node)

    def _call(self, name: Name, node: exp.Func) -> None:
        spelled = ".".join(name).lower()
        # On DuckDB a built-in function answers to any schema's name, and as a method.
        bare = spelled if self._dialect == "bigquery" else name[-1].lower()
        is_source = isinstance(node.parent, exp.Table | exp.Lateral) and node.arg_key == "this"
        is_method = isinstance(node.parent, exp.Dot) and node.arg_key == "expression"
        pure = vocabulary.PURE_TABLE_FUNCTIONS if is_source else vocabulary.PURE.get(self._dialect, frozenset())
        if spelled in self._temporary_functions:
            return
        if bare in vocabulary.CLOCKS or bare == "current_date":
            self._clock(bare, node)
        elif bare == "age" and len(node.expressions) + (is_method and len(name) == 1) < 2:
            self._clock("age with one argument", node)
        elif is_source and vocabulary.OPAQUE.fullmatch(bare):
            self._impure(f"calls {bare}", is_opaque=True)
        elif bare in vocabulary.IMPURE:
            self._impure(f"calls {bare}")
        elif self._dialect == "bigquery" and len(name) == 2 and name[0].lower() in vocabulary.IMPURE_FAMILIES:
            self._impure(f"calls {spelled}", is_opaque=is_source)
        elif spelled not in pure and not (self._dialect == "duckdb" and spelled in vocabulary.DUCKDB_SYNTAX):
            self._routines.add(name)

    def _name(self, parts: list[exp.Expr]) -> Name:
        return scope.name_of((part.name for part in parts), self._dialect)

    def _called_name(self, call: exp.Anonymous) -> Name:
        prefix: Name = ("net",) if isinstance(call.parent, exp.NetFunc) else ()
        if isinstance(call.parent, exp.Table) and call.arg_key == "this":
            prefix = scope.qualifier(call.parent)
        elif isinstance(call.parent, exp.Dot) and call.arg_key == "expression":
            prefix = scope.qualifier(call.parent.this)
        name = scope.name_of((*prefix, call.name), self._dialect)
        return name[1:] if self._dialect == "bigquery" and len(name) > 1 and name[0].lower() == "safe" else name

    def _spelling(self, node: exp.Expr | None) -> str:
        """The node's first token as it stands in the text, in lower case, where sqlglot kept its place."""
        place = node.meta if node is not None else {}
        return self._sql[place["start"] : place["end"] + 1].lower() if place.get("start") is not None else ""

    def _called_as(self, node: exp.Expr) -> str:
        name = self._spelling(node).strip('"`')
        return name if name.isidentifier() else ""

    def _label(self, node: exp.Expr) -> str:
        return self._called_as(node) or (node.sql_name().lower() if isinstance(node, exp.Func) else node.key)


def _is_literal(token: Token) -> bool:
    return is_string(token) or token.token_type is TokenType.NUMBER


def _zone_of_date_from(clock: exp.Expr, name: str) -> str | None:
    """If all that is taken from the clock is its date: in which zone, with "" for the default one."""
    if name not in vocabulary.MOMENTS or (isinstance(clock, exp.Func) and any(clock.iter_expressions())):
        return None
    outer = clock.parent
    while isinstance(outer, exp.Paren) or (isinstance(outer, exp.Cast) and outer.to.is_type(*vocabulary.MOMENT_TYPES)):
        clock, outer = outer, outer.parent
    if isinstance(outer, exp.Cast):
        return "" if outer.to.is_type("date") else None
    if not isinstance(outer, exp.Date) or clock is not outer.this:
        return None
    zone = outer.args.get("zone")
    return "" if zone is None else zone.name if zone.is_string else None


def _can_follow(tree: exp.Expr, tokens: list[Token]) -> bool:
    if isinstance(tree, _DEFINITIONS):
        return tree.args.get("kind") in ("TABLE", "VIEW", *(_ROUTINE_KINDS if isinstance(tree, exp.Create) else ()))
    if isinstance(tree, exp.Set):
        return vocabulary.NAME_SETTINGS.isdisjoint(token.text.lower() for token in tokens)
    return isinstance(tree, (exp.Query, exp.Values, exp.Pivot, exp.Declare, *_ROW_CHANGES))


def _is_target(table: exp.Table) -> bool:
    node = table.parent if isinstance(table.parent, exp.Schema) else table
    if isinstance(node.parent, exp.TruncateTable | exp.Into):
        return True
    return isinstance(node.parent, _ROW_CHANGES + _DEFINITIONS) and node.arg_key in ("this", "tables")


def _only_reports(table: exp.Table) -> bool:
    """A bare count of the table, a copy of it, or a subquery among the output columns keeps no row out."""
    steps = [(child, parent) for child, parent in scope.outwards(table) if not isinstance(parent, exp.SetOperation)]
    clause, top = steps[-1]
    if not isinstance(top, exp.Select):
        return isinstance(table.parent, exp.Clone | exp.LikeProperty | exp.Schema | exp.Reference)
    if clause is table.parent and sum(map(bool, top.args.values())) == 2:
        return all(isinstance(item, exp.Count) and item.find(exp.Star) for item in top.expressions)
    reads_another = top.args.get("from_") or any(item.find(exp.Table) for item in top.expressions if item is not clause)
    return clause.arg_key == "expressions" and bool(reads_another)


def _ranks(node: exp.Expr) -> bool:
    """A new row of the tables in it may put an earlier one out of the result."""
    if isinstance(node, exp.Join):
        return node.method == "ASOF" or node.kind == "ANTI" or bool(node.side and _is_by_order(node.args.get("on")))
    return (
        isinstance(node, _RANKING)
        or (isinstance(node, exp.AggFunc) and not isinstance(node, _ADDING))
        or (isinstance(node, exp.Distinct) and bool(node.args.get("on")))
        or (isinstance(node, exp.In) and isinstance(node.parent, exp.Not))
    )


def _is_by_order(condition: exp.Expr | None) -> bool:
    return bool(condition and condition.find(exp.GT, exp.GTE, exp.LT, exp.LTE))
