"""What can be told of SQL from its words alone, for statements that sqlglot may not parse."""

import re
from collections.abc import Collection, Iterator
from itertools import pairwise

from sqlglot.tokenizer_core import Token, TokenType

from runner.sql.findings import Cause, Findings
from runner.sql.functions import CLOCKS
from runner.sql.names import split_path

EXPIRY = re.compile(r"\w*(expiration|staleness)\w*", re.IGNORECASE)
SETS_EXPIRY = "sets an expiry or a staleness"

# These match a statement's outline: see _outline.
_NAME = r"\S+"
_KEY = r"(PRIMARY KEY \(\)|UNIQUE \(\)|FOREIGN KEY \(\) REFERENCES \S+( \(\))?)( NOT ENFORCED)?"
_ACTION = (
    rf"((ALTER COLUMN (IF EXISTS )?{_NAME} )?SET OPTIONS \(\)|ADD (CONSTRAINT (IF NOT EXISTS )?{_NAME} )?{_KEY}"
    rf"|DROP PRIMARY KEY( IF EXISTS)?|DROP CONSTRAINT (IF EXISTS )?{_NAME})"
)
_RESOURCE = (
    r"(MEMORY_LIMIT|MAX_MEMORY|THREADS|WORKER_THREADS|TEMP_DIRECTORY|MAX_TEMP_DIRECTORY_SIZE|ENABLE_PROGRESS_BAR"
    r"|PRESERVE_INSERTION_ORDER)"
)
_HOUSEKEEPING = re.compile(
    r"(GRANT|REVOKE|COMMENT ON|ANALYZE|VACUUM)( .*)?|(FORCE )?CHECKPOINT( \S+)?"
    r"|(BEGIN|START|COMMIT|END|ROLLBACK)( TRANSACTION| WORK)?"
    r"|(CREATE( OR REPLACE)?|DROP)( UNIQUE| SEARCH| VECTOR)? INDEX .*"
    rf"|CREATE SCHEMA (IF NOT EXISTS )?{_NAME}( OPTIONS \(\))?"
    rf"|ALTER (TABLE|VIEW|MATERIALIZED VIEW|SCHEMA) (IF EXISTS )?{_NAME} {_ACTION}( , {_ACTION})*"
    rf"|(SET( GLOBAL| SESSION)?|PRAGMA) {_RESOURCE} (=|TO) \w+"
)
_FIRST_WORDS = re.compile(
    r"GRANT|REVOKE|COMMENT|ANALYZE|VACUUM|FORCE|CHECKPOINT|BEGIN|START|COMMIT|END|ROLLBACK|CREATE|DROP|ALTER|SET|PRAGMA",
    re.IGNORECASE,
)

_COMMENT_OR_STRING = re.compile(r"--[^\n]*|/\*.*?(?:\*/|\Z)|'[^']*'", re.DOTALL)
_PART = r"(?:`[^`]+`|\"[^\"]+\"|\w[\w*-]*)"
_MENTION = re.compile(
    r"\b(?:(?P<write>insert(?:\s+or\s+\w+)?(?:\s+into)?|update|delete(?:\s+from)?|merge(?:\s+into)?"
    r"|truncate(?:\s+table)?|load\s+data\s+(?:into|overwrite)"
    r"|(?:create|drop|alter)\s+(?:\w+\s+){0,3}?(?:table|view)(?:\s+if(?:\s+not)?\s+exists)?)"
    r"|(?P<copy>copy)|from|join|using|table)\s+"
    rf"(?!(?:set|select|from|when|where|values|row|unnest|lateral)\b)(?P<name>{_PART}(?:\.{_PART})*)"
    r"(?=(?P<loads>\s*(?:\([^()]*\)\s*)?from\b)?)",
    re.IGNORECASE,
)

_ADDS = re.compile(r"insert(\s+into)?|create\s.*\sexists", re.IGNORECASE | re.DOTALL)


def is_string(token: Token) -> bool:
    return token.token_type.name.endswith("STRING")


def statements(sql: str, tokens: list[Token]) -> Iterator[tuple[str, list[Token]]]:
    """The text and the tokens of each statement that is not empty."""
    first = start = 0
    for at, token in enumerate(tokens):
        if token.token_type is TokenType.SEMICOLON:
            if at > first:
                yield sql[start : token.start], tokens[first:at]
            first, start = at + 1, token.end + 1
    if first < len(tokens):
        yield sql[start:], tokens[first:]


def depth_of_calls(tokens: list[Token], names: Collection[TokenType]) -> int:
    """How deeply the calls with one of those names are nested."""
    depths = [0]
    deepest = 0
    for before, token in pairwise(tokens):
        if token.token_type is TokenType.L_PAREN:
            depths.append(depths[-1] + (before.token_type in names))
            deepest = max(deepest, depths[-1])
        elif token.token_type is TokenType.R_PAREN and len(depths) > 1:
            depths.pop()
    return deepest


def without_safe_before_net(tokens: list[Token]) -> list[Token]:
    """sqlglot cannot parse `safe.net.host(x)`, and the prefix changes nothing that matters here."""
    dropped: set[int] = set()
    for at, token in enumerate(tokens):
        if token.token_type is TokenType.VAR and token.text.lower() == "safe":
            words = [after.text.lower() for after in tokens[at + 1 : at + 6]]
            if words[:3] == [".", "net", "."] and words[4:] == ["("]:
                dropped |= {at, at + 1}
    return [token for at, token in enumerate(tokens) if at not in dropped]


def read_housekeeping(tokens: list[Token], found: Findings) -> bool:
    """Whether the statement is one that changes no rows and no columns."""
    if not _FIRST_WORDS.match(tokens[0].text):
        return False
    outline = _outline(tokens)
    if not _HOUSEKEEPING.fullmatch(outline):
        return False
    options = (name for name, after in pairwise(tokens) if after.token_type is TokenType.EQ)
    if any(EXPIRY.fullmatch(option.text) for option in options):
        found.impure(SETS_EXPIRY)
    return True


def _outline(tokens: list[Token]) -> str:
    """Upper-case words, with `_` for what is quoted, `()` for what is in parentheses, and a dotted name as one."""
    words = []
    depth = 0
    for token in tokens:
        if token.token_type is TokenType.L_PAREN:
            depth += 1
        elif token.token_type is TokenType.R_PAREN:
            depth -= 1
            if depth == 0:
                words.append("()")
        elif depth == 0:
            words.append("_" if is_string(token) or token.token_type is TokenType.IDENTIFIER else token.text.upper())
    return re.sub(r" ?([.-]) ?", r"\1", " ".join(words)) if depth == 0 else ""


def give_up(sql: str, found: Findings) -> None:
    """Marks the SQL opaque, and notes the names that stand where tables do. They may be too many or too few."""
    code = _COMMENT_OR_STRING.sub(" '' ", sql)
    is_clock = not (CLOCKS | {"current_date"}).isdisjoint(re.findall(r"\w+", code.lower()))
    found.causes.append(Cause("has SQL that the runner cannot follow", is_clock=is_clock, is_opaque=True))
    for mention in _MENTION.finditer(code):
        name = split_path(re.sub(r"[`\"]", "", mention["name"]))
        is_written = mention["write"] or (mention["copy"] and mention["loads"])
        only_adds = _ADDS.fullmatch(mention["write"] or "")
        (found.inserts if only_adds else found.rewrites if is_written else found.tables).add(name)
