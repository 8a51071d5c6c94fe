"""What a run's one-off vars and backfill window reach. It goes by words, and so may only refuse."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping

from runner.outcome import Refused
from runner.phrases import some
from runner.project.plan import Plan, display_name, is_test
from runner.sql.templates import words_in

_COMMENT = re.compile(r"\{#.*?#\}", re.DOTALL)
_BY_NAME = re.compile(r"""\b(?:var|has_var)\s*\(\s*(?:var_name\s*=\s*)?\\*['"]([^'"\\]+)\\*['"]\s*(?=[,)])""")
# A computed name, `var` passed on as a value, or all of the run's vars at once.
_ANY = re.compile(
    r"""\b(?:var|has_var)\s*\(|=\s*var\s*-?%\}|\[\\*['"]var\\*['"]\]"""
    r"""|\binvocation_args_dict\W{1,4}(?:get\W{1,4})?vars\b|\bflags\.VARS\b"""
)
_WINDOW = re.compile(r"(?i)event_time_(start|end)")


def vars_read(code: str, names: Collection[str]) -> set[str]:
    code = _COMMENT.sub("", code)
    return set(names) if _ANY.search(_BY_NAME.sub("", code)) else set(names).intersection(_BY_NAME.findall(code))


def reached_by_vars(
    plan: Plan, names: Collection[str], code_of: Callable[[str], str], hooks: Iterable[str]
) -> dict[str, set[str]]:
    """For each planned node whose rows may depend on some of these vars: which. `hooks` run before the nodes."""
    carriers = [(words_in(hook).written, read) for hook in hooks if (read := vars_read(hook, names))]
    reached: dict[str, set[str]] = {}
    for node in (node for node in plan.nodes if not is_test(node.unique_id)):
        code = code_of(node.unique_id)
        found = vars_read(code, names).union(*(reached.get(parent, ()) for parent in node.parents))
        if carriers:
            words = words_in(code)
            tables = {word.rpartition("__")[2] for word in words.read} | words.read
            found = found.union(*(read for written, read in carriers if not tables.isdisjoint(written)))
        if found:
            reached[node.unique_id] = found
            # A hook of its own can leave them in a table for a later node.
            carriers += [(written, found)] if (written := words_in(code).written - {"this"}) else []
    return reached


def refuse_to_rewrite(existing: Mapping[str, set[str]]) -> None:
    """`existing` are the added ancestors that one-off vars reach, and that already have a table."""
    if existing:
        tables, names = sorted(map(display_name, existing)), sorted(set().union(*existing.values()))
        raise Refused(
            f"This run changes the job's vars ({some(names)}), and would rebuild {some(tables)} with them, which "
            f"the selection does not name. To rebuild with these vars, add `{' '.join(tables)}` to the selection. "
            f"To leave what is there, exclude it: --exclude {' '.join(tables)}"
        )


def reads_window(code: str) -> bool:
    return bool(_WINDOW.search(_COMMENT.sub("", code)))
