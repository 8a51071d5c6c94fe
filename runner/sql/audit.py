"""Which select items only pass to a query's output, so that their value can change nothing else."""

from collections.abc import Collection
from functools import cached_property

from sqlglot import exp
from sqlglot.tokenizer_core import Token

from runner.sql.scope import cte_named_by, row_name
from runner.sql.words import is_string


class AuditColumns:
    def __init__(self, query: exp.Query, tokens: list[Token], dialect: str) -> None:
        self._query = query
        self._tokens = tokens
        self._dialect = dialect
        self._verdicts: dict[str, bool] = {}

    def holding(self, node: exp.Expr | None, among: Collection[str] | None = None) -> str | None:
        """The alias of a select item around the node that only passes to the output."""
        while node is not None:
            if isinstance(node, exp.Alias) and _is_item(node):
                name = node.alias.lower()
                if (among is None or name in among) and self._only_passes(name):
                    return name
            node = node.parent
        return None

    def _only_passes(self, name: str) -> bool:
        if name not in self._verdicts:
            items = [item for item in self._items if item.output_name.lower() == name]
            flow = _Flow(name, items, self._readers, self._dialect)
            self._verdicts[name] = (
                not self._is_used_outside(name, items)
                # An UNNEST in a select item decides how many rows there are.
                and not any(item.find(exp.Explode) for item in items)
                and all(flow.is_harmless(item.parent) for item in items if item.parent)
            )
        return self._verdicts[name]

    def _is_used_outside(self, name: str, items: list[exp.Expr]) -> bool:
        """It counts tokens, so that a use shows whatever sqlglot has made of it."""
        dropped = [node for star in self._query.find_all(exp.Star) for node in star.args.get("except_") or ()]
        known = {part.meta.get("start") for node in (*items, *dropped) for part in node.find_all(exp.Identifier)}
        # A string can name a field: `t['loaded_at']`. That needs the whole row, which _Flow refuses.
        mentions = (token for token in self._tokens if token.text.lower() == name and not is_string(token))
        return any(token.start not in known for token in mentions)

    @cached_property
    def _items(self) -> list[exp.Expr]:
        return [item for select in self._query.find_all(exp.Select) for item in select.expressions]

    @cached_property
    def _readers(self) -> dict[int, list[exp.Table]]:
        """The mentions of each CTE, by its identity."""
        readers: dict[int, list[exp.Table]] = {}
        for table in self._query.find_all(exp.Table):
            if cte := cte_named_by(table, self._dialect):
                readers.setdefault(id(cte), []).append(table)
        return readers


class _Flow:
    """Follows one column outwards, to find the uses that do not name it: by position, by star or by whole row."""

    def __init__(self, name: str, items: list[exp.Expr], readers: dict[int, list[exp.Table]], dialect: str) -> None:
        self._name = name
        self._readers = readers
        self._dialect = dialect
        self._seen: set[int] = set()
        self._columns: dict[int, list[str] | None] = {}
        # A value that is the same in every row can neither split nor join groups of rows.
        self._varies = any(column.name.lower() != name for item in items for column in item.find_all(exp.Column))

    def is_harmless(self, query: exp.Expr) -> bool:
        """`query` has the column in its output."""
        pending = [query]
        while pending:
            node = pending.pop()
            if id(node) not in self._seen:
                self._seen.add(id(node))
                onward = None if self._is_used_by(node) else self._onward(node)
                if onward is None:
                    return False
                pending += onward
        return True

    def _is_used_by(self, node: exp.Expr) -> bool:
        args = node.args
        if args.get("pivots") or node.alias_column_names or (isinstance(node, exp.Select) and args.get("kind")):
            return True
        if self._varies and (args.get("distinct") or args.get("group")):
            return True
        keys = [key.this for key in args["order"].expressions] if args.get("order") else []
        if isinstance(args.get("distinct"), exp.Distinct) and (on := args["distinct"].args.get("on")):
            keys += on.expressions
        return any(self._may_be_named_by(key, node) for key in keys)

    def _may_be_named_by(self, key: exp.Expr, query: exp.Expr) -> bool:
        if key.is_int:
            columns = self._output(query)
            return columns is None or columns[int(key.name) - 1 : int(key.name)] == [self._name]
        return key.name.lower() == "all" or bool(key.find(exp.PositionalColumn, exp.Columns, exp.Star))

    def _onward(self, node: exp.Expr) -> list[exp.Expr] | None:
        """What gets the column from this node, or None if it goes where it can have an effect."""
        parent = node.parent
        if parent is None:
            return []
        if isinstance(node, exp.CTE):
            return list(self._readers.get(id(node), ()))
        if node.arg_key == "this" and isinstance(parent, exp.Subquery | exp.CTE):
            return [parent]
        if isinstance(parent, exp.Union):
            return [parent] if self._keeps_its_name(node, parent) else None
        if node.arg_key == "this" and isinstance(parent, exp.From | exp.Join) and isinstance(parent.parent, exp.Select):
            select = parent.parent
            if _uses_whole_rows(select, row_name(node)):
                return None
            return [select] if any(_is_star(item) for item in select.expressions) else []
        return None

    def _keeps_its_name(self, branch: exp.Expr, union: exp.Union) -> bool:
        if branch is union.this or union.args.get("by_name"):
            return True
        names, own = self._output(union.this), self._output(branch)
        if names is None or own is None:
            return False
        return all(name == self._name for name, mine in zip(names, own, strict=False) if mine == self._name)

    def _output(self, query: exp.Expr) -> list[str] | None:
        """The names of its columns in order, where the text shows them."""
        if id(query) not in self._columns:
            self._columns[id(query)] = None  # A recursive CTE comes back here.
            self._columns[id(query)] = self._find_output(query)
        return self._columns[id(query)]

    def _find_output(self, query: exp.Expr) -> list[str] | None:
        while isinstance(query, exp.SetOperation) and not query.args.get("by_name"):
            query = query.this
        if query.alias_column_names or query.args.get("pivots"):
            return None
        if isinstance(query, exp.Subquery | exp.CTE):
            return self._output(query.this)
        if isinstance(query, exp.Table):
            cte = cte_named_by(query, self._dialect)
            return self._output(cte) if cte else None
        if not isinstance(query, exp.Select):
            return None
        names: list[str] = []
        for item in query.expressions:
            if isinstance(item, exp.Star) and not any(item.args.values()) and not query.args.get("joins"):
                source = query.args.get("from_")
                expanded = self._output(source.this) if source else None
                if expanded is None:
                    return None
                names += expanded
            elif _is_star(item) or item.find(exp.Columns, exp.Explode):
                return None
            else:
                names.append(item.output_name.lower())
        return names


def _is_item(node: exp.Expr) -> bool:
    return isinstance(node.parent, exp.Select) and node.arg_key == "expressions"


def _is_star(item: exp.Expr) -> bool:
    return isinstance(item, exp.Star) or (isinstance(item, exp.Column) and isinstance(item.this, exp.Star))


def _uses_whole_rows(select: exp.Select, row: str) -> bool:
    """Whether it may use a source's columns without naming them, other than to select them all."""
    for node in select.dfs(prune=lambda node: isinstance(node, exp.With)):
        if isinstance(node, exp.Columns | exp.PositionalColumn):
            return True
        if isinstance(node, exp.Join) and node.method == "NATURAL":
            return True
        if isinstance(node, exp.Column | exp.TableColumn) and node.name.lower() == row:
            return True
        if _is_star(node) and not isinstance(node.parent, exp.Column):
            if not _is_item(node):
                if not (isinstance(node, exp.Star) and isinstance(node.parent, exp.Count)):
                    return True
            elif node.parent is not select and node.text("table").lower() == row and node.text("table"):
                return True
    return False
