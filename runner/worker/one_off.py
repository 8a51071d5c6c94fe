"""Keeps a run's one-off values, such as a backfill's vars and window, from the tables that nobody named."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace

from runner.outcome import Refused
from runner.planning.one_off import (
    reads_one_off_flag,
    reads_window,
    refuse_to_rewrite,
    refuse_to_spare,
    refuse_to_undo,
    values_read,
    vars_named,
)
from runner.project.names import WINDOW_VARIABLES
from runner.project.node import BEFORE, START, Compiled, Hook, NodeSpec, Repeat, key_of, label_of
from runner.project.plan import Plan, Selection, children_of, is_around_build, is_test, reachable
from runner.project.reasons import Explanation, Why
from runner.project.trace import FLAGS, Use
from runner.protocol import BuildOrder, Override
from runner.records import ANNOUNCED, Built
from runner.reuse.currency import ANY_SOURCE, Decision, Observation
from runner.reuse.rules import NodeState, Rule
from runner.sql import Effects, Name
from runner.worker.draining import Draining
from runner.worker.engine.base import Engine, Specs
from runner.worker.foresight import Change, Foresight, may_write_any
from runner.worker.observe import Observer

_WINDOW = FLAGS.union(map(Use.VARIABLE.key, WINDOW_VARIABLES))
_HAS_TWO_BRANCHES = re.compile(r"(?i)is_incremental|full_refresh|(get|load|load_cached)_relation|microbatch")
_GRAPH = re.compile(r"\bgraph\b")
_TARGET, *_OF_GRAPH = map(Use.CONTEXT.key, ("target", "graph", "model"))


def check_window(engine: Engine, plan: Plan, hooks_read_window: bool, is_one_task: bool) -> list[str]:
    """Give a warning, for a task of a group: all of those are given the window."""
    named = [node.unique_id for node in plan.nodes if node.is_named]
    if not (plan.nodes and engine.has_window) or any(engine.project.nodes[node].is_batched for node in named):
        return []
    if hooks_read_window or any(reads_window(engine.specs.code_behind(node)) for node in named):
        return []
    idle = "--event-time-start would backfill nothing: no named model is a microbatch model or reads the window."
    if is_one_task:
        return [idle]
    raise Refused(f"{idle} Name the microbatch model to backfill. For another kind of model, use --full-refresh.")


def check_flags(engine: Engine, plan: Plan, selection: Selection, foresight: Foresight, draining: Draining) -> None:
    """Added ancestors are built without a full refresh or a window. The others must not count on their having it."""
    if not engine.has_one_off_flags:
        return
    specs, children, nodes = engine.specs, children_of(plan.parents), engine.project.nodes
    tables = [node for node in plan.parents if node in specs.tables]
    added = added_tables(engine, plan)
    custom = {node for node in tables if specs[node].never is Why.UNKNOWN_MATERIALIZATION}
    lasting = {node for node in tables if specs[node].accumulates}
    reloaded = lasting - added

    def feeds_a_reload(node: str) -> bool:
        return not reloaded.isdisjoint(reachable([node], children.__getitem__))

    def changes_of(holder: str, templates: Iterable[str]) -> list[Change]:
        return list(filter(None, (foresight.for_flags(holder, each) for each in templates)))

    def below(changes: list[Change], own: Name | None = None) -> set[str]:
        """The tables that these write or whose rows come from one that they write, apart from the writer's `own`."""
        if any(each.writes is None for each in changes):
            return set(tables)
        if not (written := {name for each in changes for name in each.writes or ()} - {own}):
            return set()
        direct = (node for node in tables if specs.tables[node] in written or draining.may_read(node, written))
        return reachable(direct, children.__getitem__)

    def is_short(node: str) -> bool:
        """A staging model may give all its rows only when the flag is there."""
        templates = engine.templates(node)
        inlined = reachable([node], lambda each: (n for n in nodes[each].parents if nodes[n].is_ephemeral))
        of_sql = [change for each in inlined for change in changes_of(each, [engine.templates(each).sql])]
        # A header is rendered only while the project is parsed.
        has_header = templates.header and reads_one_off_flag(specs.code_behind(node))
        if (has_header or any(each.is_other_sql for each in of_sql)) and feeds_a_reload(node):
            return True
        return not reloaded.isdisjoint(below(of_sql + changes_of(node, templates.around)))

    def holds_only_latest(node: str) -> bool:
        """One that fills itself again whole loses nothing by being emptied."""
        code = specs.mentions.code_reached_by(engine.templates(node).for_rows)
        return feeds_a_reload(node) and draining.is_emptied(node) and bool(_HAS_TWO_BRANCHES.search(code))

    short = [node for node in added - (lasting - custom) if is_short(node)]
    refuse_to_spare(short + list(filter(holds_only_latest, added & lasting)), selection)
    if not (spared := added & lasting):
        return
    undone = below([change for key, hook in foresight.hooks.items() for change in changes_of(key, [hook.code])])
    for node in set(tables) - added:
        # What they do to their own tables reaches an added model as it does under dbt.
        undone |= below(changes_of(node, engine.templates(node).all), specs.tables[node])
    # One that goes by its hooks would take all that is reloaded above it for new rows.
    refilled = spared.intersection(reachable(reloaded, children.__getitem__))
    unsafe = {node for node in refilled if engine.project.repeat_of(node) is not Repeat.SAFE}
    refuse_to_undo(spared & undone | unsafe, selection)


def added_tables(engine: Engine, plan: Plan) -> set[str]:
    return {node.unique_id for node in plan.nodes if node.reason == "upstream"}.intersection(engine.specs.tables)


def check_vars(
    engine: Engine,
    plan: Plan,
    order: BuildOrder,
    selection: Selection,
    hooks: list[Hook],
    missing_among: Callable[[set[str]], set[str]],
) -> set[str]:
    """Give the nodes that one-off vars reach. An incremental model would keep their mark even if it is new."""
    specs = engine.specs
    if engine.project.is_sampled:
        return set()
    added = {node.unique_id for node in plan.nodes if node.reason == "upstream" and node.unique_id in specs}
    lasting = {node for node in added if specs[node].accumulates}
    # A start hook can leave a value in `graph` for the models.
    own_code = (specs.own_mentions.code_reached_by(hook.code) for hook in hooks if hook.phase in (START, BEFORE))
    left = " ".join(filter(_GRAPH.search, own_code))

    def code_of(node: str) -> str:
        code = specs.code_behind(node)
        return code + left if left and _GRAPH.search(code) else code

    reached: dict[str, set[str]] = {}
    dbt_vars, variables = order.override.vars, order.override.variables
    for node in (node for node in plan.parents if (dbt_vars or variables) and node in specs.tables):
        # A table that is not built passes nothing on.
        read = reachable(specs[node].parents, lambda n: specs[n].parents if specs[n].may_pass_reads_on else ())
        inherited = (reached.get(parent, ()) for parent in read)
        untraced = (name for name in variables if Use.VARIABLE.key(name) in specs.untraced_variables(node))
        if values := values_read(code_of(node), dbt_vars, variables).union(untraced, *inherited):
            reached[node] = values
    free = missing_among(added & reached.keys() - lasting)
    rewritten = {node: reached[node] for node in added & reached.keys() - free}
    tests = (node.unique_id for node in plan.nodes if is_test(node.unique_id) and not node.is_named)
    for test in (test for test in tests if order.override.has_values and specs[test].failures_table):
        values = vars_named(code := code_of(test), dbt_vars) | values_read(code, (), variables)
        rewritten[test] = values if values and not missing_among(set(specs[test].parents)) else set()
    refuse_to_rewrite({node: values for node, values in rewritten.items() if values}, selection)
    return set(reached)


def lacks_uploads_of(order: BuildOrder, built: Built | None) -> bool:
    """That build read another job's triggers, and this run has none, or only an earlier job's markers."""
    has_uploads = any(not token.startswith(ANNOUNCED) for tokens in order.triggers.values() for token in tokens)
    # Without a trace, it is not known whose they were.
    is_anothers = built.origin not in ("", order.origin) if built and built.trace else not order.triggers
    return is_anothers and not has_uploads


class Shaped:
    """The tables and routines that one-off values have reached so far in the run."""

    def __init__(self, override: Override, observer: Observer, hooks_read_window: bool) -> None:
        self._observer, self._override = observer, override
        self._values = {Use.VAR.key(name): f"the var {name}" for name in override.vars}
        self._values |= {Use.VARIABLE.key(name): f"the variable {name}" for name in override.variables}
        self._flags = _WINDOW if hooks_read_window and override else frozenset()
        self._steps = override.step_ids
        self.is_possible = bool(self._values or self._flags or self._steps)
        # Their labels by their keys. `ANY_SOURCE` stands for all.
        self._labels: dict[str, str] = {}
        # The last parts of the names of those that were foreseen.
        self._words: set[str] = set()
        # The hooks, steps and nodes whose Jinja has fetched rows from those.
        self._answered: set[str] = set()

    def note_query(self, holder: str, reading: Effects, used: Collection[str]) -> None:
        if not self.is_possible:
            return
        resolve = self._observer.warehouse.resolve
        is_read = self.route((), {each.key: label_of(each.name) for each in self._observer.read_by(reading)})
        if is_read and not reading.writes:
            self._answered.add(holder)
        is_one_off = holder.startswith(self._steps) or (is_around_build(holder) and not self._flags.isdisjoint(used))
        if is_one_off or is_read or holder in self._answered or self.route(used, {}):
            is_unknown = reading.statements is None or may_write_any(reading.statements)
            self.note(None if is_unknown else list(map(resolve, reading.fills)))
            self._labels |= {key_of(resolve(name), True): label_of(name) for name in reading.defines}

    def foresee(self, foresight: Foresight, specs: Specs) -> None:
        """A value may also shape a table by leaving out the statement that would have written it."""
        for hook in (hook for hook in foresight.hooks.values() if self._values and hook.phase in (START, BEFORE)):
            if values_read(specs.mentions.code_reached_by(hook.code), self._override.vars, self._override.variables):
                writes = foresight.writes_of(hook.unique_id)
                self.note(writes.tables)
                # Of a table that the project does not know, the words give only the last part.
                unknown = (writes.tables | writes.words) - {*specs.tables.values(), *specs.sources.values()}
                self._words |= {name[-1].lower() for name in unknown}

    def note(self, names: Collection[Name] | None) -> None:
        self._labels |= {ANY_SOURCE: "what it has run"} if names is None else {key_of(n): label_of(n) for n in names}

    def route(self, used: Iterable[str], inputs: Mapping[str, str]) -> str | None:
        """A var or a table by which the values reach what has used these keys and reads the tables so labelled."""
        routes = [*map(self._values.get, used), *map(self._labels.get, (*inputs, ANY_SOURCE))]
        routes += (label for label in inputs.values() if label.rpartition(".")[2].lower() in self._words)
        return min(filter(None, routes), default=None)


@dataclass(kw_only=True)
class OneOffGuard:
    """For the routes that show only once a node is compiled."""

    order: BuildOrder
    specs: Specs
    shaped: Shaped
    has_nothing_to_lose: Callable[[NodeSpec], bool]
    exists: Callable[[Name], bool]

    def reaching(self, state: NodeState, seen: Observation, compiled: Compiled) -> Observation:
        node, route = state.node, self._route(state, seen)
        is_cut = (
            compiled.backfill and node.shape != "incremental" and reads_window(self.specs.code_behind(node.unique_id))
        )
        return replace(seen, one_off_route=route, is_reached=bool(route or is_cut or state.reads_one_off_vars))

    def _route(self, state: NodeState, seen: Observation) -> str:
        """Only a node's last build shows what the values did to the parse."""
        built = state.table.built
        if state.node.is_test or state.is_sampled:
            return ""
        used = [*seen.used, *(built.trace.running if built and built.trace else ())]
        if route := self.shaped.route(used, {key: each.label for key, each in seen.inputs.items()}):
            return route
        override = self.order.override
        if state.is_named or not override.has_values:
            return ""
        if not built:
            return "" if state.describe().kind == "missing" else self._route_without_record(state.node, used)
        then, now, names = built.recipe, seen.recipe, [*override.vars, *override.variables]
        is_other_target = built.target != state.target if built.target else not names

        def may_set(code: str) -> bool:
            """Otherwise it is a new release that has changed it."""
            return is_other_target or (then.body == now.body and any(name in code for name in names))

        settings, parents = self.specs.project_settings, map(self.specs.code_behind, state.node.parents)
        has_other_sql = built.sql != seen.sql and (then.values != now.values or not (seen.may_vary or built.is_anew))
        defers_here = "deferral" in override.settings and not override.has_other_place
        routes = {
            "other tables to read": defers_here and not seen.inputs.keys() <= built.inputs.keys(),
            "another target": is_other_target and _TARGET in used,
            "other inputs": then.relation != now.relation and may_set(" ".join([settings, *parents])),
            "another config": then.configs != now.configs and may_set(settings),
            # The values may enable other nodes, or give them other settings.
            "other SQL from `graph` or `model`": not seen.used.isdisjoint(_OF_GRAPH)
            and then.body == now.body
            and has_other_sql,
        }
        return next((f"{said} than its last build had" for said in routes if routes[said]), "")

    def _route_without_record(self, node: NodeSpec, used: Collection[str]) -> str:
        """Nothing shows which target built it, and only words show what dbt's macros will read."""
        override = self.order.override
        if override.has_other_place and (node.has_fixed_dataset or _TARGET in used):
            return "another target, which may share its table"
        return min(values_read(self.specs.overriding_code, override.vars, override.variables), default="")

    def objection(self, rule: Rule, seen: Observation) -> Explanation | None:
        state, node, route = rule.state, rule.state.node, seen.one_off_route
        if node.is_test:
            return self._objection_to_test(state, seen)
        lacks_list = seen.is_from_triggers and lacks_uploads_of(self.order, state.table.built)
        if self.order.override and seen.is_made_from_itself and not (state.is_named or state.is_sampled):
            return Explanation(Why.ADDS_TO_ITSELF)
        if state.is_named or not (route or lacks_list):
            return None
        is_kept = (route and node.accumulates) or not self.has_nothing_to_lose(node)
        if not is_kept or rule.judge(replace(seen, own=state.describe())).reuses:
            return None
        return Explanation(Why.ONE_OFF_VALUES, route or "a list without the triggers that it was built from")

    def _objection_to_test(self, state: NodeState, seen: Observation) -> Explanation | None:
        """Its stored failures are a table too. Its parents have had their own turn."""
        table, parents = state.node.failures_table, set(map(key_of, state.node.declared))
        if not table or state.is_named or state.is_sampled:
            return None
        route = self.shaped.route((), {key: each.label for key, each in seen.inputs.items() if key not in parents})
        return Explanation(Why.ONE_OFF_VALUES, route) if route and self.exists(table) else None

    def note(self, state: NodeState, seen: Observation, decision: Decision) -> None:
        built = state.table.built
        if seen.is_reached and (decision.reason.why is not Why.CURRENT or (built and built.is_one_off)):
            self.shaped.note([state.node.table])
