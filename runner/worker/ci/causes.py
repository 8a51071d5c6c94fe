"""Why a node failed, in words that cannot hold a value from a row. The warehouse's own message can."""

import re

from runner.phrases import count

_KNOWN = re.compile(
    r"(Unrecognized name): (\w+)|(Referenced column) \"(\w+)\" not found|(Table) with name (\w+) does not exist"
    r"|(Not found: (?:Table|Dataset)) \S*?(\w+)\s|(Syntax error|Parser Error|Access Denied"
    r"|enforced contract that failed|Constraint Error|Compilation Error)()"
)
_PHRASES = {"Unrecognized name": "unknown column", "Referenced column": "unknown column", "Table": "unknown table"}


def cause_of(message: str, code: str, failing_rows: int | None) -> str | None:
    """A name is given only if it stands in the node's `code`, since Jinja can put a value where a name belongs."""
    if failing_rows:
        return count(failing_rows, "row")
    # dbt's own heading comes first, and says least.
    if not (matches := list(_KNOWN.finditer(message))):
        return None
    phrase, name = (part for part in matches[-1].groups() if part is not None)
    return f"{_PHRASES.get(phrase, phrase)} {name if name in re.findall(r'[A-Za-z0-9_]+', code) else ''}".strip()
