"""The steps before and after the nodes. They take turns with other runs as project hooks do."""

import shutil
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

from runner.outcome import Refused
from runner.phrases import some, suggest
from runner.planning.selection import sources_named
from runner.project.names import DOCS_FILES, SOURCES_FILE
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
)
from runner.protocol import KeepDocs, Order
from runner.worker.channel import Channel
from runner.worker.engine.dbt_core.commands import Commands, as_result, hook_for
from runner.worker.engine.dbt_core.events import Events, tidy
from runner.worker.engine.dbt_core.old_ledger_access import LedgerAccess
from runner.worker.engine.dbt_core.task import Build

BEFORE, AFTER = "before", "after"


class StepFailed(Exception):
    pass


class Steps:
    def __init__(
        self, build: Build, order: Order, ledger: LedgerAccess, events: Events, channel: Channel, scratch: Path
    ) -> None:
        self._build = build
        self._project = build.project
        self._commands = Commands(build.task)
        self._ledger = ledger
        self._events = events
        self._channel = channel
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
        self._freshness: dict[str, Any] = {}
        self._reported: dict[str, Any] = {}
        self.ids = list(self._steps)
        ledger.note_loaders([hook.raw_code for hook in self.hooks if hook.tags == [BEFORE]])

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
        self._read_by_plan |= self._project.sources_above(plan.parents)

    def _sources_of(self, step_id: str) -> set[str]:
        named, step = self._named[step_id], self._steps[step_id]
        if named is not None and step.selection.exclude and not (step.selection.select or self._is_alone(step)):
            return named & self._read_by_plan
        return self._read_by_plan if named is None else named

    @property
    def hooks_to_come(self) -> list[Any]:
        return [hook for hook in self.hooks if hook.tags[0] not in self._phases_done]

    @property
    def hooks(self) -> list[Any]:
        """The steps, as hooks that do the same."""
        resources, config = self._project.resources, self._build.task.config
        hooks = " ".join(resources[hook].raw_code for hook in self._project.hooks)
        return [
            hook_for(
                key,
                phase,
                step,
                [resources[source] for source in self._sources_of(key) if step.command == FRESHNESS],
                config,
                hooks if step.command == FRESHNESS and key == self._alone else "",
            )
            for phase, steps in self._phases.items()
            for key, step in steps.items()
        ]

    def run(self, phase: str) -> bool:
        """Each runs once. The first that fails ends them all."""
        if phase in self._phases_done or not (steps := self._phases[phase]):
            return True
        self._phases_done.add(phase)
        have_succeeded = False
        self._ledger.turns.enter_hooks(phase)
        try:
            with self._ledger.noting_loads(self._read_by_plan if phase == BEFORE else ()):
                have_succeeded = all(self._run(key, step) for key, step in steps.items())
        finally:
            self._ledger.turns.leave_hooks(phase, have_succeeded)
        return have_succeeded

    def _run(self, step_id: str, step: Step) -> bool:
        began, result = time.time(), NodeResult(status="success", file=step.name)
        with self._events.attributing_to(step_id):
            try:
                if step.command == OPERATION:
                    self._freshness.clear()
                    self._commands.run_operation(step)
                elif step.command == FRESHNESS:
                    result |= self._gate_on_freshness(step_id, step)
                else:
                    self._keep_docs(step)
            except MemoryError:
                raise
            except Exception as error:
                # A macro can raise anything, and dbt too counts that as the operation's failure.
                result |= {"status": "error", "message": tidy(str(error)) or repr(error)}
        self._events.step_finished(step_id, result, began)
        return is_good(result)

    def freshness_of(self, sources: Collection[str]) -> list[Any]:
        """A source is asked about once, unless a macro has run since."""
        for result in self._commands.check_freshness(set(sources) - self._freshness.keys()):
            self._freshness[result.node.unique_id] = result
        return [self._freshness[source] for source in sorted(sources) if source in self._freshness]

    def _gate_on_freshness(self, step_id: str, step: Step) -> NodeResult:
        sources = self._sources_of(step_id)
        results = self._commands.check_freshness(sources, with_hooks=step_id == self._alone)
        checked = [result for result in results if kind_of(result.node.unique_id) == "source"]
        self._freshness |= {result.node.unique_id: result for result in checked}
        self._report(checked, only_warns=False)
        if step.output:
            self._commands.write_freshness(checked, Path(step.output))
        if bad := [each.node.unique_id for each in results if not is_good({"status": str(each.status)})]:
            # The retry must build on the rows that have come by then.
            self._ledger.suspect(sources.intersection(bad))
            raise StepFailed(f"The check did not pass for {some(list(map(display_name, bad)))}.")
        due = {source for source in sources if self._project.resources[source].has_freshness}
        if unchecked := due - self._freshness.keys():
            raise StepFailed(f"dbt did not check {some(sorted(map(display_name, unchecked)))}.")
        if not checked:
            return {"status": "warn", "message": "It found no source with a freshness threshold to check."}
        return {"status": "success"}

    def warn_of_stale_sources(self) -> None:
        """Under `source_status:fresher`, a feed that has stopped would look like a quiet day."""
        gated = (self._sources_of(key) for key, step in self._steps.items() if step.command == FRESHNESS)
        self._report(self.freshness_of(self._read_by_plan.difference(*gated)), only_warns=True)

    def _report(self, results: list[Any], only_warns: bool) -> None:
        for result in results:
            self._reported[result.node.unique_id] = result
            self._events.step_finished(result.node.unique_id, as_result(result, only_warns), None)
        if self._reported:
            self._commands.write_freshness(list(self._reported.values()), self._commands.folder / SOURCES_FILE)

    @property
    def artifacts(self) -> list[str]:
        return [SOURCES_FILE] if self._reported else []

    def _keep_docs(self, step: Step) -> None:
        self._commands.generate_docs(step, self._is_alone(step))
        (self._scratch / "docs").mkdir(exist_ok=True)
        for name in DOCS_FILES:
            shutil.copy(self._commands.folder / name, self._scratch / "docs")
        self._channel.ask(KeepDocs())
