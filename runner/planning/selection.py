"""Reads a selection with dbt, and refuses one in which a term matches nothing."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from runner.outcome import Refused
from runner.phrases import suggest
from runner.project.graph import Expression, Group, Project, Term
from runner.project.plan import Selection, kind_of

# These compare with an earlier run, so finding nothing is a result and not a typo.
_STATEFUL_METHODS = ("state", "result", "source_status")


@dataclass(frozen=True)
class Reading:
    label: str
    included: Expression
    excluded: list[Expression]
    warnings: list[str]

    @property
    def may_be_empty(self) -> bool:
        return any(map(is_stateful, [self.included, *self.excluded]))


def terms_of(expression: Expression, excluded: bool = False) -> Iterator[tuple[Term, bool]]:
    """Each term, and whether it stands in an exclusion."""
    if isinstance(expression, Term):
        yield expression, excluded
        return
    for index, part in enumerate(expression.parts):
        yield from terms_of(part, excluded or (expression.operator == "difference" and index > 0))


def read(project: Project, selection: Selection, checks: bool = True) -> Reading:
    """With no `checks`, no term is searched for."""

    def label_of(name: str, value: str) -> str:
        return f"{selection.sources.get(name, name)}={value!r}"

    selector = selection.selector or (None if selection.select else project.default_selector)
    if selector:
        label = label_of("selector", selector) if selection.selector else f"The default selector {selector!r}"
        if selector not in project.selectors:
            hint = suggest(selector, project.selectors) or f" It has: {', '.join(project.selectors) or 'none'}."
            raise Refused(f"{label} is not in selectors.yml.{hint}")
        included = project.selector(selector)
    elif selection.select:
        label = label_of("select", " ".join(selection.select))
        included = _parse(project, selection.select, label)
    else:
        label, included = "The project", project.parse(())
    warnings = _check(project, included, label) if checks and (selector or selection.select) else []

    excluded: list[Expression] = []
    while isinstance(included, Group) and (included.operator == "difference" or len(included.parts) == 1):
        included, *taken_away = included.parts
        excluded += taken_away
    if selection.exclude:
        exclude_label = label_of("exclude", " ".join(selection.exclude))
        excluded.append(_parse(project, selection.exclude, exclude_label))
        warnings += _check(project, excluded[-1], exclude_label, excluded=True) if checks else []
        label += f" with {exclude_label}"
    return Reading(label, included, excluded, warnings)


def stateful_methods(project: Project, selection: Selection) -> set[str]:
    reading = read(project, selection, checks=False)
    methods = {term.method for part in (reading.included, *reading.excluded) for term, _ in terms_of(part)}
    return set() if selection.nodes else methods.intersection(_STATEFUL_METHODS)


def boundary_of(project: Project, selection: Selection) -> set[str]:
    """The nodes at which the walk upstream stops. A mistyped term would take the boundary away, so it is refused."""
    if not (selection.upstream and selection.upstream_stop):
        return set()
    label = f"{selection.sources.get('upstream_stop', 'upstream_stop')}={' '.join(selection.upstream_stop)!r}"
    expression = _parse(project, selection.upstream_stop, label)
    if is_stateful(expression):
        raise Refused(f"{label} compares with an earlier run. Name the nodes in another way, such as tag:daily.")
    _check(project, expression, label)
    return project.resolve(expression, buildable=False)


def sources_named(project: Project, selection: Selection) -> set[str]:
    sources = {name: f"source freshness --{name}" for name in ("select", "exclude", "selector")}
    reading = read(project, replace(selection, sources=sources))
    named = project.resolve(reading.included, buildable=False)
    named = named.difference(*(project.resolve(part, buildable=False) for part in reading.excluded))
    return {node for node in named if kind_of(node) == "source"}


def is_stateful(expression: Expression) -> bool:
    return any(term.method in _STATEFUL_METHODS for term, _ in terms_of(expression))


def _parse(project: Project, terms: Sequence[str], label: str) -> Expression:
    for text in (part for term in terms for part in term.split(",")):
        method = re.match(r"@?(?:\d*\+)?(\w+)[\w.]*:", text)
        if method and method[1] not in project.methods:
            known = [f"{name}:" for name in project.methods]
            hint = suggest(f"{method[1]}:", known, most=1) or f" Use one of {' '.join(known)}"
            raise Refused(f"{label} uses {method[1]}:, which is no selection method.{hint}")
    try:
        return project.parse(terms)
    except ValueError as problem:
        raise Refused(f"{label} cannot be read: {problem}") from None


def _check(project: Project, expression: Expression, label: str, excluded: bool = False) -> list[str]:
    warnings = []
    for term, in_exclusion in terms_of(expression, excluded):
        try:
            matched = project.matches(term)
        except ValueError as problem:
            raise Refused(f"{label}: {term.text} cannot be resolved: {problem}") from None
        if any(project.nodes[node].is_external for node in matched):
            # It is not this project's to build, but what lies around it is.
            matched = project.resolve(term, buildable=False)
        if term.method in _STATEFUL_METHODS or any(not project.nodes[node].is_empty for node in matched):
            continue
        complaint = f"{label}: {_why_nothing(project, term, matched)}"
        if not in_exclusion:
            raise Refused(complaint)
        warnings.append(complaint)
    return warnings if excluded else warnings + list(_check_intersections(project, expression, label))


def _why_nothing(project: Project, term: Term, matched: set[str]) -> str:
    if any(project.nodes[node].is_external for node in matched):
        return f"{term.value} belongs to another project, and the term reaches nothing of this one. Drop the term."
    if matched:
        return f"{term.text} has no code, so there is nothing to build. Fill in its file, or drop the term."
    if term.method == "fqn" and term.value.rpartition(".")[2] in project.disabled_names:
        return f"{term.value} is disabled. Enable it, or drop the term."
    hint = suggest(term.value, project.known_values(term.method)) or " Correct the term, or drop it."
    return f"{term.text} matches nothing.{hint}"


def _check_intersections(project: Project, expression: Expression, label: str) -> Iterator[str]:
    if isinstance(expression, Term):
        return
    parts = expression.parts[:1] if expression.operator == "difference" else expression.parts
    if expression.operator == "intersection" and len(parts) > 1 and not is_stateful(expression):
        terms = [term for term, _ in terms_of(expression)]
        together, apart = (separator.join(term.text for term in terms) for separator in ", ")
        meaning = f"A comma takes only what its terms share; to build them all, separate them with a space: {apart}"
        if not project.resolve(expression, buildable=True):
            raise Refused(f"{label}: {together} matches nothing. {meaning}")
        if all(term.method == "fqn" for term in terms):
            yield f"{label}: {meaning}"
    for part in parts:
        yield from _check_intersections(project, part, label)
