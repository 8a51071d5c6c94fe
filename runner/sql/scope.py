"""What a name stands for: a table, a routine, a common table expression, or an array of an outer row.

sqlglot's own scopes do not reach the subqueries of every statement, and copy the common tables for each query.
"""

from collections.abc import Iterable, Iterator

from sqlglot import exp

from runner.sql import Name

_CHAINS = (exp.SetOperation, exp.Binary)


def name_of(parts: Iterable[str], dialect: str) -> Name:
    """BigQuery's dots count inside backticks too, except in a project's domain: `example.com:project`."""
    if dialect != "bigquery":
        return tuple(parts)
    domain, colon, rest = ".".join(parts).rpartition(":")
    first, *others = rest.split(".")
    return (domain + colon + first, *others)


def qualifier(node: exp.Expr | None) -> Name:
    """The parts of `a.b`, or none for any other expression: a function after that is a method of its value."""
    if isinstance(node, exp.Table):
        return tuple(filter(None, (node.catalog, node.db)))
    if isinstance(node, exp.Identifier):
        return (node.name,)
    if isinstance(node, exp.Column):
        return tuple(part.name for part in node.parts)
    if isinstance(node, exp.Dot) and isinstance(node.expression, exp.Identifier) and (head := qualifier(node.this)):
        return (*head, node.name)
    return ()


def index(statement: exp.Expr) -> exp.Expr:
    """Notes on the tree what the functions below look up, so that none takes longer in a longer statement."""
    for node in statement.dfs():
        if isinstance(node, exp.With):
            node.meta["tables"] = {cte.alias.lower(): cte for cte in reversed(node.expressions)}
        elif isinstance(node, _CHAINS) and isinstance(node.parent, _CHAINS) and not node.args.get("with_"):
            node.meta["last_link"] = node.parent.meta.get("last_link", node)
        elif isinstance(node, exp.Select | exp.Update | exp.Delete | exp.Merge):
            sources = [clause.this for clause in (node.args.get("from_"), *(node.args.get("joins") or ())) if clause]
            sources += [source for source in (node.this, node.args.get("using")) if isinstance(source, exp.Expr)]
            node.meta["rows"] = {row_name(source): at for at, source in reversed(list(enumerate(sources)))}
    return statement


def outwards(child: exp.Expr) -> Iterator[tuple[exp.Expr, exp.Expr]]:
    """Each node around this one, after its child. A chain such as `a UNION b UNION c` takes one step."""
    while child.parent is not None:
        child = child.parent.meta.get("last_link", child)
        assert child.parent is not None
        yield child, child.parent
        child = child.parent


def cte_named_by(table: exp.Table, dialect: str) -> exp.CTE | None:
    if table.args.get("db") or not isinstance(table.this, exp.Identifier):
        return None
    name, is_recursive_term = table.name.lower(), False
    for child, parent in outwards(table):
        clause = parent if isinstance(parent, exp.With) else parent.args.get("with_")
        cte: exp.CTE | None = clause.meta["tables"].get(name) if clause and clause is not child else None
        if clause and cte:
            is_recursion = clause.recursive and (dialect == "bigquery" or (is_recursive_term and cte is child))
            if clause is not parent or is_recursion or (cte.index or 0) < (child.index or 0):
                return cte
        # Only the last branch of its own union sees a recursive CTE. Elsewhere in it, the name is a table's.
        if not isinstance(parent, exp.CTE | exp.Subquery):
            is_recursive_term = isinstance(parent, exp.Union) and child.arg_key == "expression"
    return None


def is_array_path(table: exp.Table) -> bool:
    """BigQuery's `t.items`, where `t` is a row of this query or of one around it."""
    head, *rest = table.parts
    if not rest or head.args.get("quoted"):
        return False
    # A subquery in a FROM clause does not see its neighbours.
    is_in_subquery = is_source = False
    for child, parent in outwards(table):
        if isinstance(parent, exp.Join):
            is_source = child.arg_key == "this" and not isinstance(child, exp.Unnest)
        if (place := parent.meta.get("rows", {}).get(head.name.lower())) is not None:
            if isinstance(child, exp.Join):
                if not (is_source and is_in_subquery) and place < (child.index or 0) + (1 if is_source else 2):
                    return True
            elif not isinstance(child, exp.From | exp.With) and child.arg_key not in ("this", "using"):
                return True
        is_in_subquery |= "rows" in parent.meta
    return False


def row_name(source: exp.Expr) -> str:
    """The name by which a query calls the rows of one of its sources."""
    if isinstance(source, exp.Unnest) and source.alias_column_names:
        return source.alias_column_names[0].lower()
    return source.alias_or_name.lower()
