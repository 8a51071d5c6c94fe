"""What a BigQuery statement does, told by patterns: they are cheap, and share no mistake with the runner's parser."""

import re
from dataclasses import dataclass

from tests.rig.bigquery_emulator import PROJECT

_NAME = r"(?:`[^`]+`|[\w-]+)(?:\.(?:`[^`]+`|[\w-]+))*"
_TEXT = re.compile(
    r"""`[^`]*`|--[^\n]*|#[^\n]*|/\*.*?\*/|\"\"\".*?\"\"\"|'''.*?'''|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'""", re.S
)
_HEAD = re.compile(
    r"\s*(?:begin\s+)?(?:(?P<ddl>create|drop|alter)\s+(?:or\s+replace\s+)?(?:temp\w*\s+|external\s+|snapshot\s+)?"
    r"(?P<kind>table\s+function|function|table|materialized\s+view|view|schema|(?:all\s+)?row\s+access\s+polic\w+)\s+"
    r"(?P<if>if\s+(?:not\s+)?exists\s+)?(?:(?:\w+\s+)?on\s+)?"
    rf"|(?P<dml>insert|merge|update|delete|truncate)\s+(?:into\s+|from\s+|table\s+)?)(?P<name>{_NAME})",
    re.I,
)


@dataclass
class Statement:
    verb: str = "select"
    kind: str = "table"
    target: tuple = ()
    is_conditional: bool = False
    # In lower case and without strings: what stands between the target and AS.
    options: str = ""
    body: str = ""
    names: frozenset = frozenset()
    sql: str = ""


def full_name(text, kind="table"):
    parts = tuple(text.replace("`", "").split("."))
    return (PROJECT, *parts) if len(parts) == (1 if kind == "schema" else 2) else parts


def statements(sql):
    bare = _TEXT.sub(lambda found: found[0] if found[0][0] == "`" else " " * len(found[0]), sql)
    spans = [found.span() for found in re.finditer(r"[^;]+", bare) if found[0].strip()]
    return [_statement(sql[start:end], bare[start:end]) for start, end in spans]


def _statement(sql, bare):
    head = _HEAD.match(bare)
    start = head.end() if head else 0
    names = frozenset(full_name(name) for name in re.findall(_NAME, bare[start:]) if "." in name)
    if not head:
        return Statement(names=names, sql=sql)
    kind = "policy" if "polic" in (head["kind"] or "").lower() else " ".join((head["kind"] or "table").lower().split())
    target, divide = full_name(head["name"], kind), _top_level_as(bare, start)
    body = sql[divide + 2 :].strip()
    verb = (head["ddl"] or head["dml"]).lower()
    names |= {target} if verb in ("merge", "update", "delete") else set()
    return Statement(verb, kind, target, bool(head["if"]), bare[start:divide].lower(), body, names, sql)


def _top_level_as(bare, start):
    depth = 0
    for found in re.compile(r"`[^`]*`|[()]|\bas\b", re.I).finditer(bare, start):
        depth += {"(": 1, ")": -1}.get(found[0], 0)
        if not depth and found[0].lower() == "as":
            return found.start()
    return len(bare)
