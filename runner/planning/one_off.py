"""What a run's one-off vars and backfill window reach. It goes by words, and so may only refuse."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping

from runner.outcome import Refused
from runner.phrases import some
from runner.project.plan import Plan, display_name, is_test
from runner.sql import Name
from runner.sql.templates import JINJA_COMMENT, words_in

_BY_NAME = re.compile(r"""\b(?:var|has_var)\s*\(\s*(?:var_name\s*=\s*)?\\*['"]([^'"\\]+)\\*['"]\s*(?=[,)])""")
# A computed name, `var` passed on as a value, or all of the run's vars at once.
_ANY = re.compile(
    r"""\b(?:var|has_var)\s*\(|=\s*var\s*-?%\}|\{[{%][^{}]*?[(,=\[:]\s*var\s*[,)\]}]|\[\\*['"]var\\*['"]\]"""
    r"""|\binvocation_args_dict\W{1,4}(?:get\W{1,4})?vars\b|\bflags\.VARS\b"""
)
_DOTTED = re.compile(r"""\b(\w++)(?:\s*+-?\}\})?[`"]?\.(?=[`"]?(\w+))""")
_WINDOW = re.compile(r"(?i)event_time_(start|end)")
_FLAGS = re.compile(r"\b(flags|invocation_args_dict|env_var)\b")
# What any later statement may use without naming a table.
_DEFINITION = re.compile(r"(?i)\bcreate\s(\s*\w+\s){0,4}?\s*(function|macro|procedure)\b|\bset\s+(variable\b|@@)")


def vars_read(code: str, names: Collection[str]) -> set[str]:
    code = JINJA_COMMENT.sub("", code)
    return set(names) if _ANY.search(_BY_NAME.sub("", code)) else set(names).intersection(_BY_NAME.findall(code))


def reached_by_vars(
    plan: Plan,
    names: Collection[str],
    code_of: Callable[[str], str],
    tables: Mapping[str, Name],
    hooks: Iterable[str],
    has_window: bool = False,
) -> dict[str, set[str]]:
    """For each planned node whose rows may depend on some of these vars: which. `hooks` run before the nodes."""
    # By a table's word or dotted name, the vars that may have shaped it.
    carried, everywhere = defaultdict[str, set[str]](set), set[str]()
    for hook in hooks:
        read, words = vars_read(hook, names), words_in(hook)
        # An added node does not see the window itself, but it sees what a hook has made of it.
        read |= {"--event-time-start"} if has_window and reads_window(hook) else set()
        # A view outside the project can hide who reads what a hook has set up.
        if words.rewrites_any or words.written - words.inserted or _DEFINITION.search(hook):
            everywhere |= read
        for word in words.written:
            carried[word.rpartition("__")[2]] |= read
    codes = {node.unique_id: code_of(node.unique_id) for node in plan.nodes if not is_test(node.unique_id)}
    reached = {node: vars_read(code, names) | everywhere for node, code in codes.items()}
    reads, writes, parents, has_grown = {}, {}, plan.parents, True
    for node, code in codes.items():
        words, (*_, dataset, table) = words_in(code), ("", "", *tables.get(node, ()))
        reads[node] = {word.rpartition("__")[2] for word in words.read} | set(
            map(".".join, _DOTTED.findall(code.lower()))
        )
        reads[node] |= {f"?.{word}" for word in words.quoted if words.looks_up}
        # As in `{{ target.schema }}.orders`, `{{ target.schema }}_marts.orders` and a lookup in Jinja.
        endings = (dataset[at:] for at, letter in enumerate(dataset) if letter == "_")
        own = {f"{place}.{table}".lower() for place in (dataset, "schema", "dataset", *endings, "?")}
        writes[node] = own | {word.rpartition("__")[2] for word in words.written}
    # A node that reads a table by its name can come before the one that writes it.
    while has_grown:
        before = sum(map(len, carried.values()))
        for node, found in reached.items():
            found.update(*(reached.get(each, ()) for each in parents[node]), *(carried[each] for each in reads[node]))
            for each in writes[node]:
                carried[each] |= found
        has_grown = sum(map(len, carried.values())) > before
    return {node: found for node, found in reached.items() if found}


def refuse_to_rewrite(existing: Mapping[str, set[str]]) -> None:
    """`existing` are the added ancestors that one-off vars reach, and that already have a table."""
    if existing:
        tables, names = sorted(map(display_name, existing)), sorted(set().union(*existing.values()))
        raise Refused(
            f"This run has one-off values ({some(names)}), and would rebuild {some(tables)} with them, which "
            f"the selection does not name. To rebuild with these values, add `{' '.join(tables)}` to the selection. "
            f"To leave what is there, exclude it: --exclude {' '.join(tables)}"
        )


def reads_window(code: str) -> bool:
    return bool(_WINDOW.search(code := JINJA_COMMENT.sub("", code)) and _FLAGS.search(code))
