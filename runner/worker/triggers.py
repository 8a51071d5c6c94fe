"""How the list in DBT_RUN_TRIGGERS reaches the nodes of a plan, and what follows for appends that have served some."""

import contextlib
import itertools
from collections.abc import Container, Iterable, Iterator
from dataclasses import replace
from functools import cached_property

from runner.outcome import Refused
from runner.planning.one_off import reads_window, values_read
from runner.planning.planner import make_plan
from runner.planning.selection import stateful_methods
from runner.project.mentions import may_read_triggers
from runner.project.node import BEFORE, START, Hook, NodeSpec, Repeat
from runner.project.plan import Plan, children_of, display_name, reachable
from runner.protocol import BuildOrder
from runner.records import ANNOUNCED, CALLERS, Appends
from runner.reuse.appends import unserved
from runner.worker.bookkeeper import Bookkeeper
from runner.worker.draining import Draining
from runner.worker.engine.base import Engine
from runner.worker.foresight import Foresight


class TriggerFlow:
    def __init__(self, engine: Engine, order: BuildOrder, foresight: Foresight, draining: Draining) -> None:
        self._engine = engine
        self._order = order
        self._foresight = foresight
        self._draining = draining

    @cached_property
    def _reading_hooks(self) -> list[Hook]:
        hooks, mentions = self._foresight.hooks.values(), self._engine.specs.mentions
        return [hook for hook in hooks if may_read_triggers(mentions.code_reached_by(hook.code))]

    @cached_property
    def _may_reach_any_table(self) -> bool:
        """A step or a start hook can carry the list anywhere. A hook that only logs it cannot."""
        hooks = self._reading_hooks
        sent = (self._foresight.sent_by(hook.unique_id, hook.code) for hook in hooks if hook.phase == START)
        return any(hook.phase == BEFORE for hook in hooks) or any(
            not each.is_exact or any(reading.text.strip() for reading in each.readings) for each in sent
        )

    def is_fed(self, unique_id: str) -> bool:
        """The list may reach it other than by `env_var` as it is compiled, so that it cannot be shown a shorter one."""
        specs, is_python = self._engine.specs, self._engine.project.nodes[unique_id].is_python
        return bool(self._order.triggers) and (
            self._may_reach_any_table
            or specs.holds_triggers(unique_id)
            or (specs.may_read_triggers(unique_id) and (is_python or self._has_computed_hook(unique_id)))
        )

    def _has_computed_hook(self, unique_id: str) -> bool:
        """`config()` can build one from the list when the project is parsed."""
        templates = self._engine.templates(unique_id)
        return any(hook not in templates.sql for hook in templates.around)

    def with_readers(self, plan: Plan) -> Plan:
        if not self._order.triggers:
            return plan
        direct = [node for node in plan.parents if self.is_fed(node) or self._engine.specs.may_read_triggers(node)]
        readers = reachable(direct, children_of(plan.parents).__getitem__)
        nodes = [replace(node, reads_triggers=node.unique_id in readers) for node in plan.nodes]
        is_read = bool(readers or self._reading_hooks)
        return replace(plan, nodes=nodes, reads_triggers=is_read)

    def to_serve_first(self, plan: Plan, keeper: Bookkeeper) -> list[str]:
        """A model that is not safe to repeat, and has served some of the triggers, must see only the others. Its own
        SQL can be shown a shorter list. If the list reaches it in any other way, or it still owes those that it has
        served some hooks, they need a build of their own.
        """
        triggers = {uri: tokens for uri, tokens in self._order.triggers.items() if tokens}
        readers = {node.unique_id for node in plan.nodes if node.reads_triggers}
        specs = self._engine.specs
        for node in (node for node in plan.nodes if node.reads_triggers and node.unique_id in specs.tables):
            spec = specs[node.unique_id]
            if node.full_refresh or not (table := keeper.ledger.table(spec.key)).appends:
                continue
            served = keeper.receipts_of(spec).served.get(self._order.origin, ())
            left = set(unserved(triggers, served))
            is_fed = self.is_fed(node.unique_id) or not readers.isdisjoint(node.parents)
            if (is_fed or table.is_dirty or table.appends.unfinished) and 0 < len(left) < len(triggers):
                if not self._draining.is_drained_by_node(node.unique_id):
                    return [uri for uri in triggers if uri not in left]
                if not self._order.force:
                    raise Refused(
                        f"{display_name(node.unique_id)} has served some of these triggers, and a build for those "
                        "would clear the rows of the others. If the served rows are gone from its input, run "
                        "`dbt-runner build --force`, which serves them all at once."
                    )
        return []

    def hooks_to_put_off(self, plan: Plan) -> set[str]:
        """While some triggers are set aside, a hook that does not go by the list would clear their rows too."""
        order, specs = self._order, self._engine.specs
        listed = {token for tokens in order.triggers.values() for token in tokens}
        if listed.issuperset(order.pending.get(order.origin, ())):
            return set()
        readers = (node.unique_id for node in plan.nodes if node.reads_triggers and node.unique_id in specs.tables)
        marking = {hook for node in readers for hook in self._draining.marking_at_end(node, if_unknown=False)}
        return marking - {hook.unique_id for hook in self._reading_hooks}

    @cached_property
    def _jobs_nodes(self) -> Container[str]:
        """What the job may build. Where the run cannot tell, that is anything."""
        project, own = self._engine.project, self._order.override.jobs_selection
        with contextlib.suppress(Refused):
            if own and not stateful_methods(project, own):
                return make_plan(project, own, is_outline=True).parents
        return project.nodes

    def _jobs_appends(self, nodes: Iterable[str], keeper: Bookkeeper) -> Iterator[tuple[str, Appends, bool]]:
        """The job's blind appends among these, if it has a trigger pending, and whether each has served that."""
        specs, override = self._engine.specs, self._order.override
        for node, (origin, tokens) in itertools.product(nodes, self._order.left_alone.items()):
            known = keeper.ledger.table(specs[node].key).appends or Appends()
            if self._engine.project.repeat_of(node) is Repeat.UNSAFE and (
                origin in known.served or (not override.has_other_place and node in self._jobs_nodes)
            ):
                yield node, known, known.served.get(origin, {}).keys() >= set(tokens)

    def refuse_to_refresh(self, plan: Plan, keeper: Bookkeeper) -> None:
        """A full refresh may load a pending upload, which the job would then append again."""
        tables = self._engine.specs.tables
        refreshed = [each.unique_id for each in plan.nodes if each.full_refresh and each.unique_id in tables]
        for node, _, has_served in self._jobs_appends(refreshed, keeper):
            if not has_served:
                raise Refused(
                    f"The job has a pending trigger, and would append its rows to {display_name(node)} again after "
                    "this full refresh. Let the job serve it first, or delete the trigger if the refresh loads that "
                    "upload. If it does not, add --force."
                )

    def refuse_to_append(self, plan: Plan, keeper: Bookkeeper) -> None:
        """Where no value of its own reaches a model, an override adds the rows of a pending upload, as the job does."""
        order, specs = self._order, self._engine.specs
        if self._engine.project.is_sampled or order.triggers:
            return
        named = (each for each in plan.nodes if each.reason == "selected" and not each.full_refresh)
        for node, known, _ in self._jobs_appends([n.unique_id for n in named if n.unique_id in specs.tables], keeper):
            is_done = order.caller[0] in known.served.get(CALLERS, ())
            if not (is_done or node in keeper.with_one_off_vars or self._gets_other_rows(node, plan)):
                raise Refused(
                    f"The job has a pending trigger, for which it appends to {display_name(node)}, and this run would "
                    "add those rows too. Let the job serve it first, or exclude that model. If this run loads other "
                    "rows, add --force."
                )

    def _gets_other_rows(self, unique_id: str, plan: Plan) -> bool:
        """Than the job would give it: through the window, or from what a hook or step makes otherwise."""
        engine, specs, override = self._engine, self._engine.specs, self._order.override
        above = reachable([unique_id], lambda node: engine.project.nodes[node].parents) & specs.tables.keys()
        named = (node.unique_id for node in plan.nodes if node.is_named and node.unique_id in above)
        if engine.has_window and any(map(reads_window, map(specs.code_behind, named))):
            return True

        def loads_otherwise(hook: Hook) -> bool:
            code = specs.own_mentions.code_reached_by(hook.code)
            has_value = values_read(code, override.vars, override.variables) or (
                engine.has_window and reads_window(code)
            )
            is_replaced = hook.unique_id.removeprefix("operation.").startswith(override.step_ids)
            return hook.phase in (START, BEFORE) and bool(has_value or is_replaced)

        loading = filter(loads_otherwise, self._foresight.hooks.values())
        writes = (self._foresight.writes_of(hook.unique_id) for hook in loading)
        loaded = {name for each in writes for name, _ in each.rewritten | each.inserted}
        return bool(loaded) and any(self._draining.may_read(node, loaded) for node in above)

    def refuse_to_drain(self, plan: Plan, keeper: Bookkeeper) -> None:
        """A request that was complete comes again. A hook must not clear new rows that an append will not take."""
        order, engine, specs = self._order, self._engine, self._engine.specs
        tokens = order.pending.get(order.origin) or order.caller[:1]
        is_announced = bool(order.pending) and all(token.startswith(ANNOUNCED) for token in tokens)
        if order.force or not (order.was_complete or is_announced):
            return

        def has_served(node: NodeSpec) -> bool:
            table = keeper.ledger.table(node.key)
            is_again = table.built and (order.was_complete or table.built.request != order.request)
            served = table.appends.served.get(order.origin or CALLERS, {}) if table.appends and is_again else {}
            return served.keys() >= set(tokens) and engine.project.repeat_of(node.unique_id) is Repeat.UNSAFE

        for node in (node for node in plan.parents if node in specs.tables and has_served(specs[node])):
            if self._draining.takes_rows_for_loaded(node):
                raise Refused(
                    f"{display_name(node)} has already appended for this request, and the run may now clear or mark "
                    "rows that it has not taken. To append them, use another run key or upload the trigger. If there "
                    "are none, run `dbt-runner build --force`."
                )
