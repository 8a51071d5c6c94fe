"""Which select items only pass to a query's output, so that their value can change nothing else."""

from collections.abc import Collection

from sqlglot import exp
from sqlglot.tokenizer_core import Token

from runner.sql.scope import cte_named_by, outwards, row_name
from runner.sql.statements import is_string

# Each name is followed through the whole query, so only a few that were not declared are tried.
_MAX_CANDIDATES = 20
# `select *, *` doubles the columns at each level.
_MAX_COLUMNS = 10_000


class AuditColumns:
    """Follows a column outwards, to find the uses that do not name it: by position, by star or by whole row."""

    def __init__(self, query: exp.Query, tokens: list[Token], dialect: str) -> None:
        self._tokens = tokens
        self._dialect = dialect
        self._items = [item for select in query.find_all(exp.Select) for item in select.expressions]
        self._dropped = [node for star in query.find_all(exp.Star) for node in star.args.get("except_") or ()]
        self._verdicts: dict[str, bool] = {}
        for table in query.find_all(exp.Table):
            if cte := cte_named_by(table, dialect):
                cte.meta.setdefault("readers", []).append(table)

    def holding(self, node: exp.Expr | None, among: Collection[str] | None = None) -> str | None:
        """The alias of a select item around the node that only passes to the output."""
        for item, _ in outwards(node) if node else ():
            name = item.alias.lower() if isinstance(item, exp.Alias) and _is_item(item) else None
            if name is not None and (among is None or name in among):
                if name not in self._verdicts and (among or len(self._verdicts) < _MAX_CANDIDATES):
                    self._verdicts[name] = self._only_passes(name)
                if self._verdicts.get(name):
                    return name
        return None

    def _only_passes(self, name: str) -> bool:
        items = [item for item in self._items if item.output_name.lower() == name]
        known = {part.meta.get("start") for node in (*items, *self._dropped) for part in node.find_all(exp.Identifier)}
        # Tokens show a use whatever sqlglot has made of it. A string, as in `t['loaded_at']`, needs the whole row.
        if any(each.text.lower() == name and not is_string(each) and each.start not in known for each in self._tokens):
            return False
        # An UNNEST in a select item decides how many rows there are.
        if any(item.find(exp.Explode) for item in items):
            return False
        # A value that is the same in every row can neither split nor join groups of rows.
        varies = any(column.name.lower() != name for item in items for column in item.find_all(exp.Column))
        pending, seen = [item.parent for item in items], set()
        while pending:
            if id(node := pending.pop()) not in seen:
                seen.add(id(node))
                if self._is_used_by(node, name, varies) or (onward := self._onward(node, name)) is None:
                    return False
                pending += onward
        return True

    def _is_used_by(self, node: exp.Expr, name: str, varies: bool) -> bool:
        args = node.args
        if args.get("pivots") or node.alias_column_names or (isinstance(node, exp.Select) and args.get("kind")):
            return True
        if varies and (args.get("distinct") or args.get("group")):
            return True
        keys = [key.this for key in args["order"].expressions] if args.get("order") else []
        if isinstance(args.get("distinct"), exp.Distinct) and (on := args["distinct"].args.get("on")):
            keys += on.expressions
        return any(self._may_name(key, node, name) for key in keys)

    def _may_name(self, key: exp.Expr, query: exp.Expr, name: str) -> bool:
        if key.is_int:
            columns = self._output(query)
            return columns is None or columns[int(key.name) - 1 : int(key.name)] == [name]
        return key.name.lower() == "all" or bool(key.find(exp.PositionalColumn, exp.Columns, exp.Star))

    def _onward(self, node: exp.Expr, name: str) -> list[exp.Expr] | None:
        """What gets the column from this node, or None if it goes where it can have an effect."""
        parent = node.parent
        if parent is None or isinstance(node, exp.CTE):
            return list(node.meta.get("readers", ()))
        if node.arg_key == "this" and isinstance(parent, exp.Subquery | exp.CTE):
            return [parent]
        if isinstance(parent, exp.Union):
            return [parent] if self._keeps_its_name(node, parent, name) else None
        if node.arg_key == "this" and isinstance(parent, exp.From | exp.Join) and isinstance(parent.parent, exp.Select):
            select = parent.parent
            if "whole_rows" not in select.meta:
                select.meta.update(whole_rows=_whole_rows(select), has_star=any(map(_is_star, select.expressions)))
            if select.meta["whole_rows"].isdisjoint((row_name(node), None)):
                return [select] if select.meta["has_star"] else []
        return None

    def _keeps_its_name(self, branch: exp.Expr, union: exp.Union, name: str) -> bool:
        if branch is union.this or union.args.get("by_name"):
            return True
        names, own = self._output(union.this), self._output(branch)
        if names is None or own is None:
            return False
        return all(first == name for first, mine in zip(names, own, strict=False) if mine == name)

    def _output(self, query: exp.Expr) -> list[str] | None:
        """The names of its columns in order, where the text shows them."""
        unions = []
        while "output" not in query.meta and isinstance(query, exp.SetOperation) and not query.args.get("by_name"):
            unions.append(query)
            query = query.this
        if "output" not in query.meta:
            query.meta["output"] = None  # A recursive CTE comes back here.
            query.meta["output"] = self._find_output(query)
        names: list[str] | None = query.meta["output"]
        for union in unions:
            union.meta["output"] = names
        return names

    def _find_output(self, query: exp.Expr) -> list[str] | None:
        if query.alias_column_names or query.args.get("pivots"):
            return None
        if isinstance(query, exp.Subquery | exp.CTE):
            return self._output(query.this)
        if isinstance(query, exp.Table) and (cte := cte_named_by(query, self._dialect)):
            return self._output(cte)
        if not isinstance(query, exp.Select):
            return None
        names: list[str] = []
        for item in query.expressions:
            if isinstance(item, exp.Star) and not any(item.args.values()) and not query.args.get("joins"):
                source = query.args.get("from_")
                if not source or (expanded := self._output(source.this)) is None or len(names) > _MAX_COLUMNS:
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


def _whole_rows(select: exp.Select) -> set[str | None]:
    """The sources whose columns it may use without naming them, other than to select them all. None stands for any."""
    rows: set[str | None] = set()
    for node in select.dfs(prune=lambda node: isinstance(node, exp.With)):
        if isinstance(node, exp.Columns | exp.PositionalColumn) or (
            isinstance(node, exp.Join) and node.method == "NATURAL"
        ):
            rows.add(None)
        if isinstance(node, exp.Column | exp.TableColumn):
            rows.add(node.name.lower())
        if _is_star(node) and not isinstance(node.parent, exp.Column):
            if not _is_item(node) and not (isinstance(node, exp.Star) and isinstance(node.parent, exp.Count)):
                rows.add(None)
            elif node.parent is not select and node.text("table"):
                rows.add(node.text("table").lower())
    return rows
