"""Goes through parsed statements, and notes their tables, routines, writes and impurities."""

import re
from collections import Counter

from sqlglot import exp
from sqlglot.tokenizer_core import Token, TokenType

from runner.sql import Name, functions
from runner.sql.findings import Findings
from runner.sql.kinds import CLOCK_KINDS, OPAQUE_KINDS, PURE_KINDS
from runner.sql.names import called_name, name_of, qualifier
from runner.sql.scope import cte_named_by, is_array_path
from runner.sql.words import EXPIRY, SETS_EXPIRY

_ROW_CHANGES = (exp.Insert, exp.Update, exp.Delete, exp.Merge, exp.TruncateTable)
_DEFINITIONS = (exp.Create, exp.Drop, exp.Alter)
_ROUTINE_KINDS = ("FUNCTION", "MACRO")
_FILE = re.compile(r".*(/.*|\.(csv|tsv|parquet|json|jsonl|ndjson|xlsx|avro|gz|zst|db|duckdb))", re.IGNORECASE)
_NAME_SETTINGS = {"search_path", "schema", "dataset_id", "dataset_project_id", "project_id"}
_CLOCK_WORDS = {"now", "today", "tomorrow", "yesterday"}
_REASONS = {
    "TableSample": "reads a sample",
    "Version": "reads a table as of some time",
    "HistoricalData": "reads a table as of some time",
    "Parameter": "uses a parameter or a variable",
    "Placeholder": "uses a parameter or a variable",
    "SessionParameter": "uses a parameter or a variable",
    "Declare": "declares a variable",
    "Set": "sets a variable or an option",
}


class TreeReader:
    """Reads the statements of one text, in order."""

    def __init__(self, sql: str, dialect: str, found: Findings) -> None:
        self._sql = sql
        self._dialect = dialect
        self._found = found
        self._temporary_functions: set[str] = set()
        self._tokens: list[Token] = []

    def read(self, statement: exp.Expr, tokens: list[Token]) -> bool:
        """False if the statement, or some of it, cannot be followed."""
        if not _can_follow(statement, tokens):
            return False
        self._tokens = tokens
        kinds: Counter[type] = Counter()
        for node in statement.dfs():
            kinds[type(node)] += 1
            self._visit(node)
        if isinstance(statement, exp.Create) and statement.kind in _ROUTINE_KINDS:
            self._define(statement)
        return _is_whole(kinds, tokens)

    def _define(self, create: exp.Create) -> None:
        parts = name_of(create.this.find(exp.Table).parts, self._dialect)
        name = ".".join(parts)
        language = create.find(exp.LanguageProperty)
        if language and language.name.lower() != "sql":
            self._found.impure(f"defines {name}, which is not written in SQL")
        if create.find(exp.TemporaryProperty):
            self._temporary_functions.add(name.lower())
        else:
            self._found.defines.add(parts)
            self._found.impure(f"creates the routine {name}")

    def _visit(self, node: exp.Expr) -> None:
        kind = type(node).__name__
        if isinstance(node, exp.Column):
            self._column(node)
        elif isinstance(node, exp.Table):
            self._table(node)
        elif isinstance(node, exp.Anonymous):
            self._call(called_name(node, self._dialect), node)
        elif isinstance(node, exp.CurrentDate):
            self._date(node.this, node)
        elif kind in CLOCK_KINDS:
            self._found.clock(self._label(node), node)
        elif kind not in PURE_KINDS:
            verb = "calls" if isinstance(node, exp.Func) else "uses"
            reason = _REASONS.get(kind) or f"{verb} {self._label(node)}"
            (self._found.opaque if kind in OPAQUE_KINDS else self._found.impure)(reason)
        elif isinstance(node, exp.Func):
            self._known_function(node)
        elif isinstance(node, exp.Property) and EXPIRY.fullmatch(node.name):
            self._found.impure(SETS_EXPIRY)
        elif isinstance(node, exp.DataType) and node.this is exp.DataType.Type.USERDEFINED:
            self._found.impure("uses a type that is defined elsewhere")

    def _column(self, column: exp.Column) -> None:
        if column.args.get("table"):
            return
        name = column.name.lower()
        # DuckDB falls back on the function when there is no such column, even for a name in quotes.
        if name == "current_date":
            self._date(None, column)
        elif name in functions.CLOCKS and name.startswith(("current_", "localtime")):
            self._found.clock(name, column)
        elif name in functions.BARE_SESSION_VALUES and self._dialect != "bigquery":
            self._found.impure(f"may call {name}")
        elif name == "_dbt_max_partition":
            self._found.impure(f"uses the variable {name}")

    def _date(self, zone: exp.Expr | None, node: exp.Expr) -> None:
        if zone is None:
            self._found.dates.append(("", node))
        elif zone.is_string:
            self._found.dates.append((zone.name, node))
        else:
            self._found.clock("current_date with a zone that is not a literal", node)

    def _table(self, table: exp.Table) -> None:
        if isinstance(table.this, exp.Func) or isinstance(table.parent, exp.UserDefinedFunction):
            return
        if isinstance(table.this, exp.Dot) and isinstance(table.this.expression, exp.Func):
            self._found.opaque("calls a table function with too long a name")
            return
        name = name_of(table.parts, self._dialect)
        if _is_target(table):
            (self._found.inserts if _only_adds(table) else self._found.rewrites).add(name)
        elif self._dialect == "duckdb" and self._is_file(table, name):
            self._found.opaque("reads a file")
        elif not (cte_named_by(table, self._dialect) or (self._dialect == "bigquery" and is_array_path(table))):
            self._found.tables.add(name)
            # sqlglot takes `(table x)` and `(describe x)` for a table with an alias.
            if self._spelling(table.this) in ("table", "describe", "summarize", "show"):
                self._found.opaque("has SQL that the runner cannot follow")

    def _is_file(self, table: exp.Table, name: Name) -> bool:
        if cte_named_by(table, self._dialect):
            return False
        return self._spelling(table.this).endswith("'") or (len(name) < 3 and bool(_FILE.fullmatch(".".join(name))))

    def _known_function(self, node: exp.Func) -> None:
        if isinstance(node, exp.Cast):
            if node.this.is_string and node.name.lower() in _CLOCK_WORDS and node.to.is_type(*node.to.TEMPORAL_TYPES):
                self._found.clock(node.name.lower(), node)
        elif isinstance(node, exp.Unnest):
            self._quoted_path(node)
        elif isinstance(node.parent, exp.Table) and node.arg_key == "this":
            self._call((*qualifier(node.parent), self._label(node)), node)
        elif self._dialect == "duckdb" and (name := self._called_as(node)):
            self._call((name,), node)
        elif self._dialect == "duckdb" and isinstance(node, exp.Initcap | exp.Normalize):
            # DuckDB has neither, and sqlglot keeps no place for them.
            self._call((node.key,), node)

    def _quoted_path(self, unnest: exp.Unnest) -> None:
        """sqlglot makes an UNNEST of a joined name that starts with an alias. In backticks, it may be a table."""
        if self._dialect != "bigquery" or not isinstance(unnest.parent, exp.Join) or not unnest.expressions:
            return
        path = unnest.expressions[0]
        parts = list(path.find_all(exp.Identifier, bfs=False))
        if isinstance(path, exp.Column | exp.Dot) and (column := path.find(exp.Column)):
            parts = [*column.parts, *(part for part in parts if part.parent is not column)]
            start = parts[0].meta.get("start")
            openings = zip(self._tokens, self._tokens[2:], strict=False)
            if parts[0].quoted and not any(a.token_type is TokenType.UNNEST and b.start == start for a, b in openings):
                self._found.tables.add(name_of(parts, self._dialect))

    def _call(self, name: Name, node: exp.Func) -> None:
        spelled = ".".join(name).lower()
        # On DuckDB a built-in function answers to any schema's name, and as a method.
        bare = spelled if self._dialect == "bigquery" else name[-1].lower()
        is_source = isinstance(node.parent, exp.Table | exp.Lateral) and node.arg_key == "this"
        is_method = isinstance(node.parent, exp.Dot) and node.arg_key == "expression"
        pure = functions.PURE_TABLE_FUNCTIONS if is_source else functions.PURE.get(self._dialect, frozenset())
        if spelled in self._temporary_functions:
            return
        if bare in functions.CLOCKS or bare == "current_date":
            self._found.clock(bare, node)
        elif bare == "age" and len(node.expressions) + (is_method and len(name) == 1) < 2:
            self._found.clock("age with one argument", node)
        elif is_source and functions.OPAQUE.fullmatch(bare):
            self._found.opaque(f"calls {bare}")
        elif bare in functions.IMPURE:
            self._found.impure(f"calls {bare}")
        elif self._dialect == "bigquery" and len(name) == 2 and name[0].lower() in functions.IMPURE_FAMILIES:
            (self._found.opaque if is_source else self._found.impure)(f"calls {spelled}")
        elif spelled not in pure and not (self._dialect == "duckdb" and spelled in functions.DUCKDB_SYNTAX):
            self._found.routines.add(name)

    def _spelling(self, node: exp.Expr | None) -> str:
        """The node's first token as it stands in the text, in lower case, where sqlglot kept its place."""
        place = node.meta if node is not None else {}
        return self._sql[place["start"] : place["end"] + 1].lower() if place.get("start") is not None else ""

    def _called_as(self, node: exp.Expr) -> str:
        name = self._spelling(node).strip('"`')
        return name if name.isidentifier() else ""

    def _label(self, node: exp.Expr) -> str:
        return self._called_as(node) or (node.sql_name().lower() if isinstance(node, exp.Func) else node.key)


def _can_follow(statement: exp.Expr, tokens: list[Token]) -> bool:
    if isinstance(statement, _DEFINITIONS):
        kinds = ("TABLE", "VIEW", *(_ROUTINE_KINDS if isinstance(statement, exp.Create) else ()))
        return statement.args.get("kind") in kinds
    if isinstance(statement, exp.Set):
        return _NAME_SETTINGS.isdisjoint(token.text.lower() for token in tokens)
    return isinstance(statement, (exp.Query, exp.Values, exp.Pivot, exp.Declare, *_ROW_CHANGES))


def _is_whole(kinds: Counter[type], tokens: list[Token]) -> bool:
    """sqlglot drops an argument that it does not expect, and a pipe's ORDER BY when another follows."""
    words = Counter(token.token_type for token in tokens)
    if words[TokenType.PIPE_GT] and words[TokenType.ORDER_BY] > kinds[exp.Order] + kinds[exp.Window]:
        return False
    return words[TokenType.SELECT] <= kinds[exp.Select]


def _is_target(table: exp.Table) -> bool:
    node = table.parent if isinstance(table.parent, exp.Schema) else table
    if isinstance(node.parent, exp.TruncateTable | exp.AlterRename | exp.Into):
        return True
    return isinstance(node.parent, _ROW_CHANGES + _DEFINITIONS) and node.arg_key in ("this", "tables")


def _only_adds(target: exp.Table) -> bool:
    statement = target.find_ancestor(*_ROW_CHANGES, *_DEFINITIONS)
    if isinstance(statement, exp.Insert):
        return not any(map(statement.args.get, ("overwrite", "alternative", "conflict")))
    return isinstance(statement, exp.Create) and bool(statement.args.get("exists"))
