"""Sets up, for one parsed project, the parts of reuse that planning and building share. Each is made on first use."""

import contextlib
import functools
import time
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from datetime import UTC
from typing import Any

import msgspec
from dbt.adapters.factory import get_adapter
from dbt_common.invocation import get_invocation_id, get_invocation_started_at

from runner.planning.one_off import reached_by_vars, reads_window, refuse_to_rewrite
from runner.project.node import key_of, label_of
from runner.project.plan import Plan, children_of, kind_of, reachable
from runner.protocol import BuildOrder, Inheritance, Suspects, WantBaseline, WantInheritance
from runner.records import Appends, digest
from runner.reuse.appends import unserved
from runner.reuse.currency import Circumstances, loaded
from runner.sql import Name
from runner.warehouse.base import Catalog
from runner.worker.bookkeeper import Bookkeeper, Subject, lacks_real_table
from runner.worker.changes import LedgerChanges
from runner.worker.claims import Turns
from runner.worker.claims.needs import NeedsFinder
from runner.worker.engine.dbt_core.adapter import catalog_for
from runner.worker.engine.dbt_core.project import DbtProject
from runner.worker.engine.dbt_core.rehearsal import rehearse
from runner.worker.engine.dbt_core.relations import RelationCache
from runner.worker.engine.dbt_core.runner import JinjaQueries
from runner.worker.engine.dbt_core.specs import Blueprints
from runner.worker.engine.dbt_core.state import Search, WithLedger, WithUsersState, unmodified_since
from runner.worker.ledger import Line, Memory
from runner.worker.observe import Examiner
from runner.worker.visits import Surroundings


class LedgerAccess:
    """With no `order` the command builds nothing, and `get_ready` is never called."""

    def __init__(
        self, task: Any, project: DbtProject, line: Line, order: BuildOrder | None, get_ready: Callable[[], None]
    ) -> None:
        self._task = task
        self._project = project
        self._line = line
        self._order = order
        self._get_ready = get_ready
        self._memory = Memory(line)
        self._inheritance = Inheritance()
        self._suspects = dict(order.suspects if order else {})
        self._steps_load_triggers = False
        self._loaders = ""
        self._with_one_off_vars: set[str] = set()
        self._names: Mapping[str, Name] = {}
        self.starts_from: Mapping[str, Name | None] = {}
        self.relations = RelationCache(lambda: get_adapter(task.config))
        self.turns = Turns(line, self._forget)

    def _forget(self, keys: Collection[str] | None) -> None:
        self._memory.forget(keys)
        self.relations.note_written([name for key in keys or () if len(name := self._names.get(key, ())) == 3])
        stamps = self.examiner.stamps
        stamps.forget_all() if keys is None else stamps.forget_keys(keys)

    def have_warehouse_alone(self) -> None:
        """What has changed can be told only when no earlier run is still changing it."""
        self._get_ready()
        self.turns.claim_everything()

    @functools.cached_property
    def _catalog(self) -> Catalog:
        return catalog_for(self._task.config)

    @functools.cached_property
    def _blueprints(self) -> Blueprints:
        return Blueprints(self._project, self._task, self._catalog, self.starts_from)

    @functools.cached_property
    def _owners(self) -> dict[Name, str]:
        return {name: node for node, name in self._blueprints.tables.items()}

    @functools.cached_property
    def examiner(self) -> Examiner:
        assert self._order
        began = get_invocation_started_at().replace(tzinfo=UTC)
        run_values = [get_invocation_id(), self._order.run_id, f"{began:%Y-%m-%d %H:%M}", f"{began:%Y-%m-%dT%H:%M}"]
        return Examiner(self._catalog, self._memory, self._owners, self._order.audit_columns, run_values, self._loaders)

    @functools.cached_property
    def _changes(self) -> LedgerChanges:
        if self._order:
            self.have_warehouse_alone()
        return LedgerChanges(
            self._blueprints,
            self._blueprints.sources,
            self._memory,
            (lambda: self.examiner) if self._order else None,
            lambda: unmodified_since(self._line.ask(WantBaseline()), self._task),
        )

    def outline(self, search: Search) -> WithLedger | WithUsersState:
        """A comparison that leaves the warehouse alone, and so takes every source for fresher."""
        if self._task.previous_state is not None:
            return WithUsersState(self._task, search, None)
        self._get_ready()
        changes = LedgerChanges(self._blueprints, self._blueprints.sources, self._memory, None, tuple)
        return WithLedger(lambda: changes, search, self._order.matched if self._order else {}, False)

    def comparison(self, freshness: Callable[[set[str]], list[Any]], search: Search) -> WithLedger | WithUsersState:
        def check_alone(sources: set[str]) -> list[Any]:
            self.have_warehouse_alone()
            return freshness(sources)

        if self._task.previous_state is not None:
            return WithUsersState(self._task, search, check_alone if self._order else None)
        return WithLedger(lambda: self._changes, search, self._order.matched if self._order else {}, bool(self._order))

    def missing_among(self, nodes: set[str]) -> set[str]:
        if not (self._order and nodes):
            return set()
        if self._task.config.credentials.type == "bigquery":
            self._get_ready()
        else:
            self.have_warehouse_alone()
        order, tables = self._order, [self._blueprints[node] for node in nodes if node in self._blueprints]
        self._memory.fetch(node.key for node in tables)
        self.examiner.stamps.ask_for((node.table, node.shape == "routine") for node in tables)
        return {
            node.unique_id
            for node in tables
            if lacks_real_table(self._memory.table(node.key), self.examiner.own(node), order)
        }

    def keep_one_off_vars_from_ancestors(self, plan: Plan, steps: list[Any]) -> None:
        """An added ancestor may be built with them only where there is nothing to lose."""
        assert self._order
        if not self._order.one_off_vars or self._project.is_sampled:
            return
        blueprints, hooks = self._blueprints, map(self._project.resources.__getitem__, plan.hooks)
        first = [hook for hook in (*hooks, *steps) if {"on-run-start", "before"}.intersection(hook.tags)]
        codes = [blueprints.code_reached_by(hook.raw_code) for hook in first]
        reached = reached_by_vars(plan, self._order.one_off_vars, blueprints.code_behind, codes)
        added = {node.unique_id for node in plan.nodes if node.reason == "upstream" and node.unique_id in blueprints}
        self._with_one_off_vars = added & reached.keys()
        existing = self._with_one_off_vars - self.missing_among(self._with_one_off_vars)
        refuse_to_rewrite({node: reached[node] for node in existing})

    def is_window_read(self, plan: Plan, steps: list[Any]) -> bool:
        """Whether anything that sees a backfill's window acts on it."""
        resources, named = self._project.resources, [node.unique_id for node in plan.nodes if node.is_named]
        hooks = [*(resources[hook] for hook in plan.hooks), *steps]
        return (
            any(resources[node].config.get("incremental_strategy") == "microbatch" for node in named)
            or any(reads_window(self._blueprints.code_reached_by(hook.raw_code)) for hook in hooks)
            or any(reads_window(self._blueprints.code_behind(node)) for node in named)
        )

    def mark_trigger_readers(self, plan: Plan, steps: list[Any]) -> Plan:
        reading = [step for step in steps if self._blueprints.code_may_read_triggers(step.raw_code)]
        # Such a step can carry the list to any table.
        self._steps_load_triggers = any("before" in step.tags for step in reading)
        may_read = self._blueprints.may_read_triggers
        direct = [node for node in plan.parents if self._is_fed_triggers(node) or may_read(node)]
        readers = reachable(direct, children_of(plan.parents).__getitem__)
        nodes = [replace(node, reads_triggers=node.unique_id in readers) for node in plan.nodes]
        return replace(plan, nodes=nodes, reads_triggers=bool(readers or reading) or any(map(may_read, plan.hooks)))

    def _is_fed_triggers(self, unique_id: str) -> bool:
        """The list may reach it other than by `env_var` as it is compiled, so that it cannot be shown a shorter one."""
        if not (self._order and self._order.triggers):
            return False
        project, blueprints, first = self._project, self._blueprints, next(iter(self._order.triggers))
        sources = (project.resources[each] for each in project.nodes[unique_id].parents if kind_of(each) == "source")
        is_python = getattr(project.resources[unique_id], "language", None) == "python"
        is_rendered_early = blueprints.holds_triggers(unique_id) or any(first in repr(source) for source in sources)
        return (
            is_rendered_early
            or self._steps_load_triggers
            or self._start_hooks_load_triggers
            or (is_python and blueprints.may_read_triggers(unique_id))
        )

    @functools.cached_property
    def _start_hooks_load_triggers(self) -> bool:
        """Such a hook can carry the list to any table. One that only logs it cannot."""
        hooks = (
            self._project.resources[hook] for hook in self._project.hooks if self._blueprints.may_read_triggers(hook)
        )
        rehearsals = (
            rehearse(self._task.config, self._task.manifest, hook, [hook.raw_code])
            for hook in hooks
            if "on-run-start" in hook.tags
        )
        return any(not rehearsal.is_exact or "".join(rehearsal.statements).strip() for rehearsal in rehearsals)

    def suspect(self, sources: Collection[str]) -> None:
        """What earlier attempts built from these stands only if they have not moved since."""
        self._suspect([key_of(self._blueprints.sources[source]) for source in sources])

    def _suspect(self, keys: list[str]) -> None:
        assert self._order
        if keys:
            self._suspects |= dict.fromkeys(keys, self._order.attempt)
            self._line.send(Suspects(keys))

    def note_loaders(self, templates: list[str]) -> None:
        """The code of the steps before the build. Those that may write could be what loads any source."""
        writers = [code for code in templates if self._blueprints.may_write(code)]
        self._loaders = digest([(code, self._blueprints.macros_of(code)) for code in writers]) if writers else ""

    @contextlib.contextmanager
    def noting_loads(self, sources: Collection[str]) -> Iterator[None]:
        """A blind append cannot simply be built again, so it must know of rows that a retry's own step has loaded."""
        assert self._order
        is_wanted = self._loaders and self._order.attempt > 1
        names, stamps = [self._blueprints.sources[source] for source in sources if is_wanted], self.examiner.stamps

        def look() -> list[str]:
            stamps.forget_all()
            return [future.result().content for future in stamps.ask_for((name, False) for name in names)]

        before = look()
        yield
        self._suspect(
            [loaded(key_of(name)) for name, old, new in zip(names, before, look(), strict=True) if old != new]
        )

    def open(self, plan: Plan, steps: list[Any]) -> None:
        """Claim the tables of the plan and of the steps, and fetch their records."""
        assert self._order
        blueprints, resources = self._blueprints, self._project.resources
        planned = [blueprints[node] for node in plan.parents if node in blueprints]
        parents = (blueprints[parent] for node in planned for parent in node.parents)
        keys, needs = [node.key for node in (*planned, *parents)], None
        # DuckDB has one writer, and of other warehouses too little is known.
        if self._task.config.credentials.type == "bigquery":
            self._memory.fetch(keys)
            finder = NeedsFinder(self._task, self._project, blueprints, self._catalog, self._memory, steps)
            self._names = finder.names
            needs = finder.of(plan, self._order.reuse == "all", self._order.reuse != "none")
        self.turns.claim_everything() if needs is None else self.turns.claim(
            needs, {key: label_of(name) for key, name in self._names.items()}
        )
        self._memory.fetch(keys)
        self._memory.expect_tests(node for node in planned if node.is_test)
        models = [resources[node] for node in plan.parents if kind_of(node) == "model"]
        batched = [digest(model.relation_name) for model in models if model.config.incremental_strategy == "microbatch"]
        if batched or any(node.appends for node in plan.nodes):
            self._inheritance = self._line.ask(WantInheritance(batched))

    def triggers_to_serve_first(self, plan: Plan) -> list[str]:
        """A blind append that has served some of the triggers must see only the others. Its own SQL can be shown a
        shorter list. If the list reaches it in any other way, those that it has served need a build of their own.
        """
        assert self._order
        order, readers = self._order, {node.unique_id for node in plan.nodes if node.reads_triggers}
        for node in (node for node in plan.nodes if node.appends and node.reads_triggers):
            key = self._blueprints[node.unique_id].key
            inherited = self._inheritance.appends.get(node.unique_id, {})
            served = (self._memory.table(key).appends or Appends()).served
            origin = next(iter(order.pending))
            left = set(unserved(order.triggers, {*served.get(origin, ()), *inherited.get(origin, ())}))
            done = [uri for uri in order.triggers if uri not in left]
            is_fed = self._is_fed_triggers(node.unique_id) or not readers.isdisjoint(node.parents)
            if is_fed and 0 < len(done) < len(order.triggers) and self._project.is_blind_append(node.unique_id):
                return done
        return []

    def jinja_queries(self) -> JinjaQueries:
        return JinjaQueries(get_adapter(self._task.config), self.examiner, self.turns, self.relations)

    def bookkeeper(self, plan: Plan) -> Bookkeeper:
        assert self._order
        order, project = self._order, self._project
        if project.is_sampled:
            # Its rows serve no one.
            order = msgspec.structs.replace(order, caller=[uuid.uuid4().hex])
        subject = Subject(
            blueprints=self._blueprints,
            parents=lambda node: project.nodes[node].parents,
            owners=self._owners,
            is_blind_append=project.is_blind_append,
            is_fed_triggers=self._is_fed_triggers,
            relation_of=lambda node: project.resources[node].relation_name,
            moved=self._changes.moved_so_far if "_changes" in vars(self) else (),
            is_sampled=project.is_sampled,
            with_one_off_vars=self._with_one_off_vars,
        )
        circumstances = Circumstances(
            order.request, time.time(), bool(order.triggers), self._suspects, order.was_complete
        )
        around = Surroundings(order, circumstances, self._memory, self.examiner, self.turns)
        return Bookkeeper(subject, around, plan, self._inheritance, self._line)
