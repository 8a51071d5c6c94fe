"""The steps before and after the nodes. They take turns with other runs as project hooks do."""

import json
import shutil
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from runner.outcome import Refused
from runner.phrases import some, suggest
from runner.planning.selection import sources_named
from runner.project.names import DOCS_FILES, SOURCES_FILE
from runner.project.node import AFTER, BEFORE, Hook, key_of
from runner.project.plan import (
    FRESHNESS,
    OPERATION,
    STEP_COMMANDS,
    NodeResult,
    Plan,
    Step,
    display_name,
    is_good,
    kind_of,
    reachable,
)
from runner.protocol import KeepDocs, Order
from runner.sql import Name
from runner.worker.channel import Channel
from runner.worker.claims import Turns
from runner.worker.engine.base import Engine, Failure, Freshness
from runner.worker.watch import Watch


class Steps:
    def __init__(
        self,
        engine: Engine,
        order: Order,
        channel: Channel,
        turns: Turns,
        watch: Callable[[], Watch],
        scratch: Path,
    ) -> None:
        self._engine = engine
        self._project = engine.project
        self._commands = engine.commands
        self._channel = channel
        self._turns = turns
        self._watch = watch
        self._scratch = scratch
        self._phases = {
            phase: {f"step.{phase}_{number}.{step.name}": step for number, step in enumerate(steps, 1)}
            for phase, steps in ((BEFORE, order.before), (AFTER, order.after))
        }
        self._steps = self._phases[BEFORE] | self._phases[AFTER]
        self._alone = list(self._phases[BEFORE])[-1] if order.selection.command.startswith(STEP_COMMANDS) else None
        self._named = {key: self._check(step) for key, step in self._steps.items()}
        self._phases_done: set[str] = set()
        self._read_by_plan: set[str] = set()
        self._freshness: dict[str, Freshness] = {}
        self._reported: dict[str, Freshness] = {}
        self.ids = list(self._steps)

    def _check(self, step: Step) -> set[str] | None:
        """Refuse a step that names nothing. Give the sources that it names, if it has a selection."""
        if step.command == OPERATION and step.macro not in (names := self._commands.macro_names):
            raise Refused(f"`{step.name}` names no macro of the project or its packages.{suggest(step.macro, names)}")
        chosen = step.selection
        if step.command == FRESHNESS and (chosen.select or chosen.exclude or chosen.selector or self._is_alone(step)):
            if not (named := sources_named(self._project, chosen)) and (chosen.select or chosen.selector):
                raise Refused(f"`{FRESHNESS}` selects no source. For the sources above some models, write +tag:daily.")
            return named
        return None

    def _is_alone(self, step: Step) -> bool:
        return self._alone is not None and self._steps[self._alone] is step

    def note_plan(self, plan: Plan) -> None:
        stops = {*plan.stops, *plan.excluded_stops}
        above = reachable(plan.parents, lambda node: set(self._project.nodes[node].parents) - stops)
        self._read_by_plan |= {node for node in above if kind_of(node) == "source"}

    @property
    def sources(self) -> list[Name]:
        """Those above the plan."""
        return [self._engine.specs.sources[source] for source in self._read_by_plan]

    def _sources_of(self, step_id: str) -> set[str]:
        named, step = self._named[step_id], self._steps[step_id]
        if named is not None and step.selection.exclude and not (step.selection.select or self._is_alone(step)):
            return named & self._read_by_plan
        return self._read_by_plan if named is None else named

    def drop(self, hooks: Collection[str]) -> list[str]:
        """Of those after the build. Give the ids of all that are left."""
        self._phases[AFTER] = {
            key: step for key, step in self._phases[AFTER].items() if f"operation.{key}" not in hooks
        }
        return [*self._phases[BEFORE], *self._phases[AFTER]]

    @property
    def done(self) -> list[str]:
        return [hook.unique_id for hook in self.hooks if hook.phase in self._phases_done]

    @property
    def hooks(self) -> list[Hook]:
        """The steps as hooks that do the same, so that their tables are claimed in the same way."""
        steps = ((phase, key, step) for phase, each in self._phases.items() for key, step in each.items())
        return [Hook(f"operation.{key}", phase, self._as_jinja(key, step)) for phase, key, step in steps]

    def _as_jinja(self, step_id: str, step: Step) -> str:
        if step.command == OPERATION:
            return f"{{{{ {step.macro}(**fromyaml({json.dumps(step.args, ensure_ascii=False)})) }}}} "
        sources = [source.split(".", 3)[2:] for source in self._sources_of(step_id) if step.command == FRESHNESS]
        hooks = self._engine.hooks if step.command == FRESHNESS and step_id == self._alone else []
        return " ".join(
            [*(f"{{{{ source({group!r}, {name!r}) }}}}" for group, name in sources), *(hook.code for hook in hooks)]
        )

    def run(self, phase: str) -> bool:
        """Each runs once. The first that fails ends them all."""
        if phase in self._phases_done or not (steps := self._phases[phase]):
            return True
        self._phases_done.add(phase)
        have_succeeded = False
        self._turns.enter_hooks(phase)
        try:
            self._watch().sources = self.sources
            have_succeeded = all(self._run(key, step) for key, step in steps.items())
            self._watch().after_loading()
        finally:
            self._turns.leave_hooks(phase, have_succeeded)
        return have_succeeded

    def _run(self, step_id: str, step: Step) -> bool:
        began, result = time.time(), NodeResult(status="success", file=step.name)
        try:
            with self._engine.as_step(step_id):
                if step.command == OPERATION:
                    self._freshness.clear()
                    self._commands.run_operation(step)
                elif step.command == FRESHNESS:
                    result |= self._gate_on_freshness(step_id, step)
                else:
                    self._keep_docs(step)
        except Failure as failure:
            result |= {"status": "error", "message": str(failure)}
        self._engine.report(step_id, result, began)
        return is_good(result)

    def freshness_of(self, sources: Collection[str]) -> dict[str, Freshness]:
        """A source is asked about once, unless a macro has run since."""
        self._freshness |= self._commands.check_freshness(set(sources) - self._freshness.keys())
        return {source: self._freshness[source] for source in sorted(sources) if source in self._freshness}

    def _gate_on_freshness(self, step_id: str, step: Step) -> NodeResult:
        sources = self._sources_of(step_id)
        results = self._commands.check_freshness(sources, with_hooks=step_id == self._alone)
        checked = {node: found for node, found in results.items() if kind_of(node) == "source"}
        self._freshness |= checked
        self._report(checked, only_warns=False)
        if step.output:
            self._commands.write_freshness(checked, Path(step.output))
        if bad := [node for node, found in results.items() if not is_good(found.result)]:
            # The retry must build on the rows that have come by then.
            self._watch().suspect([key_of(self._engine.specs.sources[source]) for source in sources.intersection(bad)])
            raise Failure(f"The check did not pass for {some(list(map(display_name, bad)))}.")
        due = {source for source in sources if self._project.nodes[source].has_freshness}
        if unchecked := due - self._freshness.keys():
            raise Failure(f"dbt did not check {some(sorted(map(display_name, unchecked)))}.")
        if not checked:
            return {"status": "warn", "message": "It found no source with a freshness threshold to check."}
        return {"status": "success"}

    def warn_of_stale_sources(self) -> None:
        """Under `source_status:fresher`, a feed that has stopped would look like a quiet day."""
        gated = (self._sources_of(key) for key, step in self._steps.items() if step.command == FRESHNESS)
        self._report(self.freshness_of(self._read_by_plan.difference(*gated)), only_warns=True)

    def _report(self, results: Mapping[str, Freshness], only_warns: bool) -> None:
        self._reported |= results
        for source, found in results.items():
            is_softened = only_warns and found.result["status"] != "pass"
            self._engine.report(source, found.result | {"status": "warn"} if is_softened else found.result, None)
        if self._reported:
            self._commands.write_freshness(self._reported, self._commands.folder / SOURCES_FILE)

    @property
    def artifacts(self) -> list[str]:
        return [SOURCES_FILE] if self._reported else []

    def _keep_docs(self, step: Step) -> None:
        self._commands.generate_docs(step, self._is_alone(step))
        (self._scratch / "docs").mkdir(exist_ok=True)
        for name in DOCS_FILES:
            shutil.copy(self._commands.folder / name, self._scratch / "docs")
        self._channel.ask(KeepDocs())
