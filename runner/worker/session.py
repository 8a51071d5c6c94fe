"""One invocation of dbt: parse once, then plan and build on that manifest."""

import json
import os
from collections import Counter
from pathlib import Path

from runner.logs.masking import SECRET_PREFIX
from runner.outcome import Refused
from runner.project.names import TRIGGERS_VARIABLE
from runner.project.plan import NODE_COMMANDS, Plan
from runner.protocol import Order, Secrets, Survey, Verdict
from runner.worker.building import Building
from runner.worker.channel import Channel
from runner.worker.engine.dbt_core.errors import explain
from runner.worker.engine.dbt_core.events import Events
from runner.worker.engine.dbt_core.packages import adapt_packages
from runner.worker.engine.dbt_core.parse_cache import manage_parse_cache
from runner.worker.engine.dbt_core.task import Build, invoke

# Linux starts no process with a variable over 128 KiB.
_MOST_INHERITED = 100_000


class Session:
    def __init__(self, channel: Channel, order: Order, scratch: Path) -> None:
        self._channel = channel
        self._order = order
        self._scratch = scratch
        self._events = Events(channel, order.build_args)
        self._verdict = Verdict()
        self._is_parsed = False
        self._building: Building | None = None

    def run(self) -> Verdict:
        order = self._order
        _default_to(
            TARGET_PATH=str(self._scratch / "target"),
            LOG_PATH=str(self._scratch / "logs"),
            # In a container a file is memory. Naming a folder for the log turns it on.
            LOG_LEVEL_FILE="debug" if _own_value("LOG_PATH") else "none",
            # The artifacts are written once, at the end.
            WRITE_JSON="false",
            USE_COLORS="false",
        )
        if order.build:
            _show_triggers(list(order.build.triggers))
        # Importing dbt 1.12 has loaded `.env`, of which the supervisor knows nothing.
        self._channel.send(Secrets([value for name, value in os.environ.items() if name.startswith(SECRET_PREFIX)]))
        self._watch = manage_parse_cache(self._channel, self._scratch, order.per_run_variables)
        adapt_packages(installing=order.command == "deps")
        if order.command == "deps":
            args = ["deps", *order.common_args]
        else:
            command, *selection = self._command_words
            args = [command, *order.common_args, *selection, *order.build_args]
        if order.pull_request and order.pull_request.cleans:
            args += ["--project-dir", str(self._empty_project()), "--no-partial-parse"]
        error = invoke(args, self._events.forward, self._use_project)
        if error is None:
            return self._verdict
        if not isinstance(error, Exception):
            raise KeyboardInterrupt
        return explain(error, order, self._is_parsed, bool(self._building and self._building.has_begun))

    def _empty_project(self) -> Path:
        """Cleaning needs only the profile, and a pull request that was given up may not parse."""
        import yaml

        own = yaml.safe_load(Path(self._order.project_dir, "dbt_project.yml").read_bytes())
        folder = self._scratch / "project"
        folder.mkdir()
        (folder / "dbt_project.yml").write_text(yaml.safe_dump({key: own.get(key) for key in ("name", "profile")}))
        return folder

    @property
    def _command_words(self) -> list[str]:
        """A step that runs alone needs only a parse, which `build` gives."""
        selection = self._order.selection
        return [selection.command, *selection.as_arguments()] if selection.command in NODE_COMMANDS else ["build"]

    def _use_project(self, build: Build) -> None:
        self._is_parsed = True
        self._events.shows_debug |= build.wants_debug_events
        if unseen := Counter(build.selection_words) - Counter(self._command_words[1:]):
            raise Refused(
                f"dbt would also select by {' '.join(unseen)!r}, which the plan does not know of. "
                "Give the selection with --select, --exclude or --selector, one flag to a word."
            )
        if self._order.build:
            self._building = _kind_of_building(self._order)(
                build, self._order, self._channel, self._events, self._scratch
            )
            self._verdict = self._building.run(self._watch.places)
        elif self._order.command == "plan":
            self._verdict = Verdict(plan=self._plan(build))
        elif self._order.command == "doctor":
            self._verdict = Verdict(survey=self._survey(build))
        else:
            self._verdict = Verdict(has_python_models=build.has_python_models)

    def _plan(self, build: Build) -> Plan:
        return Building(build, self._order, self._channel, self._events, self._scratch).plan()

    def _survey(self, build: Build) -> Survey:
        """A refused selection still leaves the target to check."""
        try:
            nodes, refusal = list(self._plan(build).parents), None
        except Refused as refused:
            nodes, refusal = [], str(refused)
        project = build.project
        datasets, sources = project.datasets_of(nodes), project.sources_of(nodes)
        return Survey(build.bigquery_target, len(nodes), refusal, datasets, sources, project.written_tables)


def _kind_of_building(order: Order) -> type[Building]:
    if not order.pull_request:
        return Building
    from runner.worker.ci.check import Check

    return Check


def _show_triggers(uris: list[str]) -> None:
    text = os.environ[TRIGGERS_VARIABLE] = json.dumps(uris)
    if len(text) > _MOST_INHERITED:
        # Jinja and Python models read `os.environ`, which keeps it.
        os.unsetenv(TRIGGERS_VARIABLE)


def _own_value(name: str) -> str | None:
    return os.environ.get(f"DBT_ENGINE_{name}") or os.environ.get(f"DBT_{name}")


def _default_to(**defaults: str) -> None:
    """As variables, so that the user's own variables and flags win."""
    os.environ.update({f"DBT_{name}": value for name, value in defaults.items() if not _own_value(name)})
