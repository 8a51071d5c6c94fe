"""The names of tables and functions, put together from the pieces that sqlglot leaves."""

from collections.abc import Iterable

from sqlglot import exp

from runner.sql import Name


def split_path(path: str) -> Name:
    """BigQuery's dots count inside backticks too, except in a project's domain: `example.com:project`."""
    domain, colon, rest = path.rpartition(":")
    first, *others = rest.split(".")
    return (domain + colon + first, *others)


def name_of(parts: Iterable[exp.Expr], dialect: str) -> Name:
    names = tuple(part.name for part in parts)
    return split_path(".".join(names)) if dialect == "bigquery" else names


def qualifier(table: exp.Table) -> Name:
    return tuple(part for part in (table.catalog, table.db) if part)


def called_name(call: exp.Anonymous, dialect: str) -> Name:
    parent = call.parent
    prefix: Name = ()
    if isinstance(parent, exp.Table) and call.arg_key == "this":
        prefix = qualifier(parent)
    elif isinstance(parent, exp.NetFunc):
        prefix = ("net",)
    elif isinstance(parent, exp.Dot) and call.arg_key == "expression":
        prefix = _dotted(parent.this)
    if dialect != "bigquery":
        return (*prefix, call.name)
    name = split_path(".".join((*prefix, call.name)))
    return name[1:] if len(name) > 1 and name[0].lower() == "safe" else name


def _dotted(node: exp.Expr) -> Name:
    """The parts of `a.b`, or none for any other expression: a function after that is a method of its value."""
    if isinstance(node, exp.Identifier):
        return (node.name,)
    if isinstance(node, exp.Column):
        return tuple(part.name for part in node.parts)
    if isinstance(node, exp.Dot) and isinstance(node.expression, exp.Identifier) and (head := _dotted(node.this)):
        return (*head, node.name)
    return ()
