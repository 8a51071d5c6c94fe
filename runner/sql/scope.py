"""What a name in a FROM clause stands for: a table, a common table expression, or an array of an outer row."""

from sqlglot import exp


def cte_named_by(table: exp.Table, dialect: str) -> exp.CTE | None:
    if table.args.get("db") or not isinstance(table.this, exp.Identifier):
        return None
    name = table.name.lower()
    child: exp.Expr = table
    is_recursive_term = False
    while (parent := child.parent) is not None:
        visible: list[exp.CTE] = []
        if isinstance(parent, exp.With):
            visible = parent.expressions[: child.index or 0]
            if parent.recursive and dialect == "bigquery":
                visible = parent.expressions
            elif parent.recursive and is_recursive_term and isinstance(child, exp.CTE):
                visible = [*visible, child]
        elif (clause := parent.args.get("with_")) and clause is not child:
            visible = clause.expressions
        for cte in visible:
            if cte.alias.lower() == name:
                return cte
        # Only the last branch of its own union sees a recursive CTE. Elsewhere in it, the name is a table's.
        if not isinstance(parent, exp.CTE | exp.Subquery):
            is_recursive_term = isinstance(parent, exp.Union) and child.arg_key == "expression"
        child = parent
    return None


def is_array_path(table: exp.Table) -> bool:
    """BigQuery's `t.items`, where `t` is a row of this query or of one around it."""
    head, *rest = table.parts
    if not rest or head.args.get("quoted"):
        return False
    child: exp.Expr = table
    # A subquery in a FROM clause does not see its neighbours.
    is_in_subquery = is_source = False
    while (parent := child.parent) is not None:
        if isinstance(parent, exp.Join):
            is_source = child.arg_key == "this" and not isinstance(child, exp.Unnest)
        if isinstance(parent, exp.Select | exp.Update | exp.Delete | exp.Merge):
            sources = _sources(parent)
            if isinstance(child, exp.Join):
                sources = (
                    [] if is_source and is_in_subquery else sources[: (child.index or 0) + (1 if is_source else 2)]
                )
            elif isinstance(child, exp.From | exp.With) or child.arg_key in ("this", "using"):
                sources = []
            if head.name.lower() in map(row_name, sources):
                return True
            is_in_subquery = True
        child = parent
    return False


def row_name(source: exp.Expr) -> str:
    """The name by which a query calls the rows of one of its sources."""
    if isinstance(source, exp.Unnest) and source.alias_column_names:
        return source.alias_column_names[0].lower()
    return source.alias_or_name.lower()


def _sources(statement: exp.Expr) -> list[exp.Expr]:
    clauses = [statement.args.get("from_"), *(statement.args.get("joins") or ())]
    sources = [clause.this for clause in clauses if clause]
    return sources + [node for node in (statement.this, statement.args.get("using")) if isinstance(node, exp.Expr)]
