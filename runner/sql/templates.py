"""The verbs that write, and what words alone tell of a template. They find too much rather than too little."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from runner.sql import Action, code_of

IF = r"(if (not )?exists )?"
_TABLE = r"(\w+ )?(table|view) "
# Each verb that writes a table, the words between it and the name, and what it does. The first that fits counts.
_VERBS = (
    ("create", rf"(or replace )?temp(orary)? (table|view) {IF}", Action.MAKES_TEMPORARY),
    ("create", rf"or replace {_TABLE}", Action.CLEARS),
    ("create", rf"{_TABLE}if not exists ", Action.ADDS),
    ("create|alter", rf"{_TABLE}{IF}", Action.CHANGES),
    ("drop", rf"{_TABLE}{IF}", Action.CLEARS),
    ("delete|merge|truncate", r"(from |into |table )?", Action.CLEARS),
    ("insert|load data", r"overwrite (table )?", Action.CLEARS),
    ("insert", r"or \w+ (into )?", Action.CHANGES),
    ("insert", r"(into )?", Action.ADDS),
    ("update|load data", r"(into )?(table )?", Action.CHANGES),
    ("copy", r"(into )?(?=[^\s(]+\s*(\([^()]*\)\s*)?from\b|\{)", Action.CHANGES),
)
NAME = (
    r"(?!(set|select|from|into|table|function|if|when|where|values|row|unnest|lateral)(?![\w.-]))"
    r"""(?P<name>(\{\{[^{}]*\}\}|`[^`]+`|"[^"\n]+"|[\w$.:-]|(?<=\w)\*)++)"""
)


def _pattern(text: str) -> re.Pattern[str]:
    return re.compile(text.replace(" ", r"\s++"), re.IGNORECASE)


_ANY_VERB = "|".join(verbs for verbs, _, _ in _VERBS)
_PHRASES = [(_pattern(rf"({verbs}) {between}{NAME}"), action) for verbs, between, action in _VERBS]
_VERB = _pattern(rf"\b({_ANY_VERB}) ")
_READ = _pattern(rf"\b(from|join) {NAME}")
_UPSERT = _pattern(r"\bon (conflict|duplicate)\b")
# These run SQL that is not in the text, as some of dbt's macros do. Jinja's own `{% call` does not.
_INDIRECT = _pattern(
    r"\b(execute immediate|import database) "
    r"|(?<![%-])(?<![%-]\s)\bcall (?=\w++\(|[\w-]++\.[\w.-]++\s*+\(|[\w.-]*+\{|['\"`])"
    r"|\b(create_(table|view)_as|(drop|truncate|rename)_relation\w*|drop_schema|copy_table|load_dataframe|upload_file"
    r"|get_(create|replace|drop|rename|merge|delete|insert)\w*_sql)\s*+\("
)
_SILENT = _pattern(rf"\s*+($|({_ANY_VERB}|grant|revoke|comment|analyze|begin|commit)\b)")

# Its last argument, so that `source('shop', 'orders')` is not taken for the model `orders`.
_CALL = re.compile(r"""\b(ref|source)\(\s*(?:\\*['"][\w.-]+\\*['"]\s*,\s*)?\\*['"](\w+)\\*['"][^()]*\)""")
_NAMED = re.compile(r"""(?:\b(?:from|join)\s+|\.)[`"]?(\w+)""")
_QUOTED = re.compile(r"""['"](\w+)\\*(?=['"])""")
JINJA_COMMENT = re.compile(r"(?s)\{#.*?#\}")
# A piece that Jinja joins or formats into a string. One that is printed where a table stands is left whole.
_JOINED = re.compile(
    r"(?P<printed>\b(?:table|view|into|from|update|merge|delete|exists)\s++`?\{\{[^{}]*+\}\})"
    r"""|['"]\s*+[~+]\s*+(?P<joined>[^~+,{}\n]{1,200}?)(?:[~+]\s*+['"]|(?=[,)%}]))|(?<!\{)\{\w*+\}(?!\})|%s"""
)
_THIS = re.compile(r"""\{\{-?\s*this(\.(render|include|quote|table|name|identifier)\b[^{}]*)?\s*-?\}\}[`"]?$""")
_LAST_PART = re.compile(r"""\.[`"]?(\w+)[`"]?$|^\{\{-?\s*\.((?:ref|source)__\w+)\s*-?\}\}$""")
_LOOKUP = re.compile(r"\b(run_query|statement|adapter\.execute|get_relation|relation\.create)\b")
# The ways of Spark, BigFrames, pandas and Google's client to write a table, and to send any statement.
_PYTHON_WRITE = re.compile(
    r"\b(bigquery|bqclient|write(To|Stream)?|saveAsTable|insertInto|to_(gbq|sql|table)|sql|execute|query)\b\s*[.(]"
    r"|\bimport\s.*\bbigquery\b|\b(__import__|exec)\("
)
_IMPORT = re.compile(r"(?m)(?:^|;)\s*(?:from\s+([\w.]+)\s+import\b|import\s+([^#;\n]+))")
# These write tables only by the calls above. Any other library may do so behind a name of its own.
_PLAIN_LIBRARY = re.compile(
    r"\s*(bigframes|calendar|collections|dataclasses|datetime|decimal|functools|hashlib|itertools|json|math|numpy"
    r"|operator|pandas|pathlib|pyarrow|pyspark|random|re|scipy|sklearn|statistics|statsmodels|string|time"
    r"|typing|uuid|zoneinfo)\b"
)


@dataclass(frozen=True)
class TableWords:
    # Where SQL has a table, or in a `ref` or a `source`.
    named: frozenset[str] = frozenset()
    # Those that a statement writes.
    written: frozenset[str] = frozenset()
    quoted: frozenset[str] = frozenset()
    # Its Jinja can ask the warehouse about a table of any name.
    looks_up: bool = False
    # The written ones whose names are plain: those that only gain rows, and the others that have a dataset.
    inserted: frozenset[str] = frozenset()
    rewritten: frozenset[str] = frozenset()
    # It does more than add rows to a table whose name is computed, and is not `this`.
    rewrites_any: bool = False
    # The computed names of the tables to which it only adds.
    added_to: frozenset[str] = frozenset()
    reads_any: bool = False

    @property
    def read(self) -> frozenset[str]:
        return self.named | self.quoted if self.looks_up else self.named

    def __or__(self, other: "TableWords") -> "TableWords":
        return TableWords(**{name: value | getattr(other, name) for name, value in vars(self).items()})


def called(function: str, name: str) -> str:
    """The word for a node that is named through `ref` or `source`."""
    return f"{function}__{name}".lower()


def writes_in(text: str) -> Iterator[tuple[Action, re.Match[str]]]:
    """Each phrase that writes a table. The match has the table's `name`."""
    upserts = _UPSERT.search(text)
    for verb in _VERB.finditer(text):
        for phrase, action in _PHRASES:
            if found := phrase.match(text, verb.start()):
                yield Action.CHANGES if upserts and action is Action.ADDS else action, found
                break


def words_in(text: str) -> TableWords:
    text = _CALL.sub(lambda call: "." + called(call[1], call[2]), JINJA_COMMENT.sub("", text)).lower()
    looks_up, quoted = bool(_LOOKUP.search(text)), frozenset(_QUOTED.findall(text))
    named, text = Counter(_NAMED.findall(text)), _JOINED.sub(_as_printed, text)
    written, inserted, rewritten, rewrites_any = set(), set[str](), set[str](), bool(_INDIRECT.search(text))
    added_to = set[str]()
    for action, found in writes_in(text):
        if action is Action.MAKES_TEMPORARY or _THIS.search(name := found["name"]):
            continue
        # A plain `create table` fails rather than replace anything.
        adds = action is Action.ADDS or (action is Action.CHANGES and found[1] == "create")
        is_computed = _is_computed(name)
        written.update([] if is_computed else re.findall(r"\w+", name)[-1:])
        added_to.update([name] if adds and is_computed else [])
        if last := _LAST_PART.search(name):
            (inserted if adds else rewritten).add(last[1] or last[2])
            named[last[1] or last[2]] -= adds
        elif "{{" in name:
            rewrites_any |= not adds
        elif adds:
            inserted.update(re.findall(r"\w+", name)[-1:])
    return TableWords(
        named=frozenset(+named),
        written=frozenset(written),
        quoted=quoted,
        looks_up=looks_up,
        inserted=frozenset(inserted),
        rewritten=frozenset(rewritten),
        rewrites_any=rewrites_any,
        added_to=frozenset(added_to),
        reads_any=any(_is_computed(found["name"]) for found in _READ.finditer(text)),
    )


def _is_computed(name: str) -> bool:
    """It ends in a variable of Jinja's, whose own name is no table's."""
    return name.rstrip('`"').endswith("}}") and not (_LAST_PART.search(name) or _THIS.search(name))


def _as_printed(piece: re.Match[str]) -> str:
    return piece[0] if piece["printed"] else f"{{{{ {piece['joined'] or 'x'} }}}}"


def may_write(text: str) -> bool:
    """Whether a template, however it is rendered, has a word that could change a table."""
    return bool(_VERB.search(text) or _INDIRECT.search(text))


def may_rewrite(text: str, table: str) -> bool:
    """Whether a model's hook could do more than add rows to its table, whose name ends in this word."""
    phrases = writes_in(_JOINED.sub(_as_printed, text.lower()))
    names = (found["name"] for action, found in phrases if action in (Action.CLEARS, Action.CHANGES))
    is_its = (table.lower() in re.findall(r"\w+", name) or _THIS.search(name) or _is_computed(name) for name in names)
    return any(is_its) or bool(_INDIRECT.search(text))


def python_may_write(code: str) -> bool:
    """Whether a Python model could change a table other than its own."""
    modules = (module for found in _IMPORT.findall(code) for module in "".join(found).split(","))
    return bool(_PYTHON_WRITE.search(code)) or not all(map(_PLAIN_LIBRARY.match, modules))


def may_have_answer(sql: str) -> bool:
    """Whether a template could go on to use rows that the SQL returns."""
    code = code_of(sql)
    return "returning" in re.findall(r"\w+", code.lower()) or not all(map(_SILENT.match, code.split(";")))


def may_be_script(sql: str) -> bool:
    """Whether it could be several statements, of which the first may hold though a later one fails."""
    return ";" in sql.strip().rstrip(";")


def compares_with(sql: str, values: Iterable[str]) -> bool:
    """Whether one of these stands, as a literal, after a comparison in a filter."""
    conditions = "".join(re.split(r"(?i)\b(?:where|on|having)\b", sql, maxsplit=1)[1:])
    return any(
        re.search(rf"[=>][\sa-zA-Z_(]*?['\"]?{re.escape(value)}", conditions) for value in values if value in conditions
    )
