"""From a selection to the exact set of nodes to build."""

import graphlib
from collections.abc import Callable, Iterable, Set
from dataclasses import replace

from runner.outcome import Refused
from runner.phrases import some, suggest
from runner.planning.one_off import refuse_to_spare
from runner.planning.selection import boundary_of, is_stateful, read, terms_of
from runner.project.graph import Comparison, Expression, Project, Term
from runner.project.node import Repeat
from runner.project.plan import (
    NODE_COMMANDS,
    LeftOut,
    Plan,
    PlannedNode,
    Reason,
    Selection,
    children_of,
    display_name,
    is_test,
    kind_of,
    reachable,
)

# They build nothing themselves, but naming one asks for what it needs.
_BUILT_THROUGH_UPSTREAM = ("metric", "semantic_model")
_READERS = ("model", "snapshot", "exposure", "function")


def make_plan(
    project: Project,
    selection: Selection,
    comparison: Comparison | None = None,
    is_outline: bool = False,
    missing_among: Callable[[set[str], set[str]], set[str]] = lambda *_: set(),
    spare: Callable[[list[str]], list[str]] = lambda _: [],
) -> Plan:
    """An outline is what a selection may come to, before the warehouse has been asked what changed.

    `missing_among` is asked which nodes at the boundary are missing, apart from what the run builds anyway. `spare`
    takes the one-off flags from the ancestors before they are judged, and gives those for which it cannot.
    """
    if selection.command not in NODE_COMMANDS:
        return Plan([])
    if selection.nodes:
        return _exact_plan(project, selection)
    reading = read(project, selection)
    selected = project.resolve(reading.included, buildable=selection.upstream)
    terms = [term for term, in_exclusion in terms_of(reading.included) if not in_exclusion]
    # Under --empty and --sample the ancestors are mostly left alone, so there is nothing of theirs to test.
    brings_tests = any(term.brings_tests for term in terms) and not project.is_sampled
    recorded, changed = comparison.recorded_and_changed() if comparison else (set(), set())
    children = children_of({unique_id: node.parents for unique_id, node in project.nodes.items() if recorded})
    reached = reachable(changed, children.__getitem__)
    # A branch that does not ask what changed wants its ancestors run, changed or not.
    always = _always_selected(project, reading.included) if recorded else set()
    spared = project.nodes.keys() - reached - _lineage(project, always) if recorded else set()
    barred = _barred(project, reading.included) if selection.upstream else set()
    barred = barred.union(*(project.resolve(part, buildable=False) for part in reading.excluded))
    boundary = _boundary(project, selected, boundary_of(project, selection))
    own = _runnable(project, _lineage(project, selected, boundary) - boundary - barred - spared) if boundary else set()
    stops = _stops(project, selected, boundary, lambda nodes: missing_among(_runnable(project, nodes - barred), own))
    # A table that counts as missing, or that only new rows can help to pass its tests, may well be unchanged.
    unfit = _lineage(project, selected, stops) & (boundary | comparison.failed()) if comparison and spared else set()
    needed = _lineage(project, unfit - stops, stops)
    spared -= needed
    wanted = _with_upstream(project, selected, brings_tests, spared, stops) if selection.upstream else selected
    if comparison and recorded and not any(term.value in ("old", "unmodified") for term in terms):
        # A change that stops at a node which this run leaves alone would select what lies below it again and again.
        sources = {node for node in project.nodes if kind_of(node) == "source"}
        passable = sources.union(wanted - barred, (node for node in project.nodes if project.nodes[node].is_ephemeral))
        asked = comparison.asked_about()
        felt, felt_as_asked = (
            reachable(each & passable - sources, lambda node: passable.intersection(children[node]))
            for each in (changed, asked)
        )
        untested = set(filter(is_test, changed))
        unfelt = (reached - felt) | (reachable(asked, children.__getitem__) - felt_as_asked)
        selected -= _runnable(project, unfelt - always)
        spared |= reached - felt - _lineage(project, always) - needed - untested
        wanted = _with_upstream(project, selected, brings_tests, spared, stops) if selection.upstream else selected

    named = {node for term in terms for node in project.matches(term)}
    planned = _runnable(project, wanted - barred)
    _refuse_to_drop(project, selection, terms, reading.excluded)
    asks_for_upstream = any(kind_of(node) in _BUILT_THROUGH_UPSTREAM for node in selected)
    warnings = reading.warnings
    if selection.command != "build" and not planned:
        # As in dbt: a script may well run `seed` and `test` for a selection that has neither.
        warnings = [*warnings, f"{reading.label} has nothing for `{selection.command}`."]
    elif not reading.may_be_empty and not (planned and (asks_for_upstream or _runnable(project, selected))):
        is_filtered = set(project.resource_types) != set(project.buildable_types)
        kinds = f" among the resource types {', '.join(sorted(project.resource_types))} (DBT_RESOURCE_TYPES)"
        raise Refused(f"{reading.label} leaves nothing to build{kinds if is_filtered else ''}. Widen the selection.")

    def reason(node: str) -> Reason:
        if is_test(node):
            on_its_own = node in named and named.isdisjoint(project.nodes[node].parents)
            return "selected" if on_its_own and node in selected else "test"
        return "selected" if node in selected else "upstream"

    by_ref = {parent for node in wanted if kind_of(node) in _READERS for parent in project.nodes[node].parents}
    nodes = [
        replace(
            node,
            is_named=node.unique_id in selected,
            is_behind_source=kind_of(node.unique_id) == "seed"
            and node.reason == "upstream"
            and node.unique_id not in by_ref,
            is_stop=node.unique_id in boundary,
        )
        for node in in_order(project, {node: reason(node) for node in planned})
    ]
    if not is_outline:
        refuse_to_spare(spare([node.unique_id for node in nodes if node.reason == "upstream"]), selection)
        _refuse_blind_appends(project, nodes, reading.label, selection)
    unchanged = _lineage(project, planned, stops) & spared if spared else set()
    is_in_step = _in_step(project, _lineage(project, planned, stops), stops)
    left_out = (
        _left_out(project, planned, wanted, barred, unchanged, is_in_step) if selection.command == "build" else []
    )
    plan = Plan(nodes, left_out, project.hooks, warnings, is_sampled=project.is_sampled)
    plan = replace(plan, stops=sorted(_runnable(project, stops - barred)), excluded_stops=sorted(stops & barred))
    if not comparison:
        return plan
    unresolved = [] if comparison.can_stamp else [term.text for term in terms if term.method == "source_status"]
    return replace(plan, warnings=plan.warnings + comparison.warnings, unresolved=unresolved)


def _refuse_to_drop(project: Project, selection: Selection, terms: list[Term], excluded: list[Expression]) -> None:
    """Someone who types a model's name may not know of the exclusion that the job has in its variable."""
    select, exclude = (selection.sources.get(name, "") for name in ("select", "exclude"))
    if selection.exclude and select.startswith("--") and not exclude.startswith("--"):
        barred = _runnable(project, project.resolve(excluded[-1], buildable=False))
        typed = {term.value for term in terms if term.method == "fqn"}
        if names := sorted(typed.intersection(map(display_name, barred))):
            raise Refused(
                f"--select names {some(names)}, which {exclude} leaves out. To build it, add --exclude '' or another "
                "exclusion. To leave it out, take it from the selection."
            )


def _refuse_blind_appends(project: Project, nodes: Iterable[PlannedNode], label: str, selection: Selection) -> None:
    added = [node.unique_id for node in nodes if node.reason == "upstream" and node.appends]
    blind = [display_name(node) for node in added if project.repeat_of(node) is Repeat.UNSAFE]
    if blind and not project.is_sampled:
        names, excluded = " ".join(blind), " ".join([*selection.exclude, *blind])
        raise Refused(
            f"{label} needs {some(blind)}. An incremental model with no unique_key, strict watermark, anti-join or "
            "delete of what it inserts adds its rows again at every run. If this job should append to it, name it "
            f"(add `{names}` to the selection). If another job does, exclude it (DBT_EXCLUDE='{excluded}'). If it is "
            "safe to repeat, give it the config meta: {dbt_runner: {safe_to_repeat: true}}."
        )


def _always_selected(project: Project, expression: Expression) -> set[str]:
    if not is_stateful(expression):
        return project.resolve(expression, buildable=True)
    if isinstance(expression, Term) or expression.operator != "union":
        return set()
    return set().union(*(_always_selected(project, part) for part in expression.parts))


def _lineage(project: Project, nodes: Iterable[str], stops: Set[str] = frozenset()) -> set[str]:
    return reachable(nodes, lambda node: () if node in stops else project.nodes[node].parents)


def _boundary(project: Project, selected: set[str], matched: set[str]) -> set[str]:
    """An ephemeral model has no table to stop at.

    What lies only beyond a stop is one too, if a test reads it or it keeps the other job's history.
    """

    def stoppable(nodes: set[str]) -> set[str]:
        return {node for node in nodes - selected if not (is_test(node) or project.nodes[node].is_ephemeral)}

    if not (boundary := stoppable(matched)):
        return boundary
    within = _lineage(project, (node for node in selected if not is_test(node)), boundary)
    beyond = _lineage(project, within & boundary) - within
    tested = reachable(filter(is_test, selected), lambda n: project.nodes[n].parents if not stoppable({n}) else ())
    return boundary | stoppable({node for node in beyond if node in tested or project.nodes[node].keeps_history})


def _stops(
    project: Project, selected: set[str], boundary: set[str], missing_among: Callable[[set[str]], set[str]]
) -> set[str]:
    """Where the walk ends. It goes on through a node whose table is missing, to find what that one needs."""
    standing, stops = set(boundary), set[str]()
    while standing and (met := (_lineage(project, selected, standing) & standing) - stops):
        missing = missing_among(met)
        stops |= met - missing
        standing -= missing
    return stops


def _exact_plan(project: Project, selection: Selection) -> Plan:
    runnable = _runnable(project, project.nodes)
    for node in selection.nodes:
        if node not in runnable:
            source = selection.sources.get("nodes", "nodes")
            hint = suggest(node, runnable) or " List the unique ids with `dbt-runner plan --json`."
            raise Refused(f"{source} names {node!r}, which this run cannot build.{hint}")
    return Plan(
        in_order(project, dict.fromkeys(selection.nodes, "selected")),
        hooks=project.hooks,
        is_sampled=project.is_sampled,
    )


def _runnable(project: Project, nodes: Iterable[str]) -> set[str]:
    return {n for n in nodes if kind_of(n) in project.resource_types and not project.nodes[n].is_empty}


def _with_upstream(
    project: Project,
    selected: set[str],
    brings_tests: bool,
    spared: Set[str] = frozenset(),
    stops: Set[str] = frozenset(),
) -> set[str]:
    lineage = _lineage(project, selected, stops)
    added = lineage - selected - spared - stops
    is_in_step = _in_step(project, lineage, stops)
    lineage -= stops
    # An unchanged ancestor may have a test that it has yet to pass.
    above = lineage - selected
    tests = {
        unique_id
        for unique_id, node in project.nodes.items()
        if is_test(unique_id) and lineage.issuperset(node.parents)
        if not (added if unique_id in spared else above).isdisjoint(node.parents) and is_in_step(node.parents)
    }
    return selected | added | (tests if brings_tests else set())


def _in_step(project: Project, lineage: set[str], stops: Set[str]) -> Callable[[Iterable[str]], bool]:
    """A stop may lag, so a test of tables that have other stops above them could fail for nothing."""
    above: dict[str, frozenset[str]] = {}
    parents = {node: () if node in stops else project.nodes[node].parents for node in lineage if stops}
    for node in graphlib.TopologicalSorter(parents).static_order():
        is_stop = node in stops and kind_of(node) != "seed"
        above[node] = frozenset([node] * is_stop).union(*map(above.__getitem__, parents[node]))
    return lambda nodes: len({above.get(node) for node in nodes if kind_of(node) != "seed"}) < 2


def _barred(project: Project, expression: Expression) -> set[str]:
    """What the exclusions inside a selector keep out, so that it does not return as an ancestor or a test."""
    if isinstance(expression, Term):
        return set()
    if expression.operator == "difference":
        kept, *taken_away = expression.parts
        return _barred(project, kept).union(*(project.resolve(part, buildable=False) for part in taken_away))
    by_part = [_barred(project, part) for part in expression.parts]
    barred = set().union(*by_part)
    if barred and expression.operator == "union":
        # One branch's exclusion does not starve another branch of what it needs.
        for part, its_own in zip(expression.parts, by_part, strict=True):
            barred -= _with_upstream(project, project.resolve(part, buildable=True), True) - its_own
    return barred


def in_order(project: Project, reasons: dict[str, Reason]) -> list[PlannedNode]:
    lineage = _lineage(project, reasons)
    sorter = graphlib.TopologicalSorter({node: project.nodes[node].parents for node in sorted(lineage)})
    # For each node, the planned nodes that stand for it: itself, or else its nearest planned ancestors.
    stand_ins: dict[str, set[str]] = {}
    ordered = []
    for unique_id in sorter.static_order():
        node = project.nodes[unique_id]
        parents = set().union(*(stand_ins[parent] for parent in node.parents))
        stand_ins[unique_id] = {unique_id} if unique_id in reasons else parents
        if reason := reasons.get(unique_id):
            refreshes = node.refreshes_if_named if reason == "selected" else node.refreshes_anyway
            appends = node.only_appends and not refreshes
            ordered.append(PlannedNode(unique_id, reason, sorted(parents), refreshes, appends))
    return ordered


def _left_out(
    project: Project,
    planned: set[str],
    wanted: set[str],
    barred: set[str],
    unchanged: set[str],
    is_in_step: Callable[[Iterable[str]], bool],
) -> list[LeftOut]:
    """What a reader might expect in the plan: the tests of planned nodes, and what was taken away."""
    left_out: list[LeftOut] = []
    for unique_id, node in project.nodes.items():
        expected = (
            unique_id in wanted
            or unique_id in unchanged
            or (is_test(unique_id) and not planned.isdisjoint(node.parents))
        )
        if unique_id in planned or not expected or kind_of(unique_id) not in project.buildable_types:
            continue
        if unique_id in barred:
            reason = "excluded"
        elif unique_id in unchanged:
            reason = "unchanged since an earlier run built it"
        elif node.is_empty:
            reason = "another project builds it" if node.is_external else "it has no code"
        elif kind_of(unique_id) not in project.resource_types:
            reason = "its resource type is filtered out"
        elif missing := [display_name(parent) for parent in node.parents if parent not in wanted]:
            reason = f"it also needs {some(missing)}, outside this plan"
        elif not is_in_step(node.parents):
            reason = "what it compares does not lie below the same stops, which may lag"
        else:
            reason = "the indirect selection mode leaves it out"
        left_out.append({"unique_id": unique_id, "reason": reason})
    return sorted(left_out, key=lambda entry: entry["unique_id"])
