"""Every setting: its variable, its flag, and how its text is read."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.logs.masking import Mask
from runner.outcome import Refused
from runner.phrases import suggest
from runner.project.plan import Selection
from runner.project.pull_request import PullRequest
from runner.settings import steps, triggers, values
from runner.store.location import Location

OWN_PREFIX = "DBT_RUNNER_"
WAYS_TO_SELECT = ("select", "selector", "nodes")
SELECTING = ("select", "exclude", "selector", "nodes")


@dataclass(frozen=True)
class Option:
    variable: str
    parse: Callable[[str], Any]
    help: str
    aliases: tuple[str, ...] = ()
    secret: bool = False

    @property
    def name(self) -> str:
        return self.variable.removeprefix(OWN_PREFIX).removeprefix("DBT_").lower()

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def variables(self) -> tuple[str, ...]:
        return (self.variable,) if self.variable.startswith(OWN_PREFIX) else dbt_spellings(self.variable)


def dbt_spellings(variable: str) -> tuple[str, str]:
    """dbt reads each of its variables under two names, and prefers the first."""
    return variable.replace("DBT_", "DBT_ENGINE_", 1), variable


def variables_of(dbt_flag: str) -> tuple[str, str]:
    return dbt_spellings("DBT_" + dbt_flag.removeprefix("--").upper().replace("-", "_"))


OPTIONS = {
    option.name: option
    for option in (
        Option("DBT_SELECT", values.terms, "What to build, in dbt's syntax.", ("-s", "--models", "--model", "-m")),
        Option("DBT_EXCLUDE", values.terms, "What to take out of the plan."),
        Option("DBT_SELECTOR", str, "A selector from selectors.yml."),
        Option("DBT_VARS", values.dbt_vars, "dbt vars, as YAML or JSON."),
        Option("DBT_FULL_REFRESH", values.boolean, "Rebuild the selected incremental models.", ("-f",)),
        Option("DBT_TARGET", str, "The profile's target.", ("-t",)),
        Option("DBT_PROJECT_DIR", values.folder, "The folder with dbt_project.yml."),
        Option("DBT_PROFILES_DIR", values.folder, "The folder with profiles.yml."),
        Option("DBT_RUNNER_UPSTREAM", values.boolean, "Add all that the selection needs. On by default."),
        Option("DBT_RUNNER_UPSTREAM_STOP", values.terms, "Ancestors to build only if their tables are missing."),
        Option(
            "DBT_RUNNER_REUSE", values.one_of("upstream", "all", "none"), "Who may be reused: upstream, all or none."
        ),
        Option("DBT_RUNNER_AUDIT_COLUMNS", values.names, "Columns that only say when or by which run a row was built."),
        Option("DBT_RUNNER_NODES", values.unique_ids, "Exact unique ids, in place of a selection."),
        Option("DBT_RUNNER_BEFORE", steps.steps, "dbt commands to run before the build, one a line."),
        Option("DBT_RUNNER_AFTER", steps.steps, "dbt commands to run after a good build, one a line."),
        Option(
            "DBT_RUNNER_TRIGGER",
            triggers.triggers,
            "Build only when this object, prefix or pattern exists. Of several, all must.",
        ),
        Option("DBT_RUNNER_NEXT_TRIGGER", triggers.next_triggers, "A marker to write on success, or several."),
        Option("DBT_RUNNER_DEPLOYED", values.deployed, "The job's own settings, to tell an override."),
        Option("DBT_RUNNER_WAIT", values.seconds, "How long to wait for a trigger."),
        Option("DBT_RUNNER_STORE", values.store, "Where the lock, the ledger and run records go, or none."),
        Option("DBT_RUNNER_PRODUCTION_STORE", values.store, "For `ci`: production's store, which it only reads."),
        Option("DBT_RUNNER_RUN_KEY", str, "Your name for this request, so that its retry resumes."),
        Option("DBT_RUNNER_MAX_ATTEMPTS", values.positive_integer, "Failed attempts before a trigger is held."),
        Option("DBT_RUNNER_LOCK_TTL", values.lease_seconds, "The lock's life without renewal."),
        Option("DBT_RUNNER_LOCK_WAIT", values.seconds, "The limit for each wait for another run."),
        Option("DBT_RUNNER_LOG_FORMAT", values.one_of("json", "text", "cloud"), "json, text or cloud."),
        Option("DBT_RUNNER_WEBHOOK", values.webhook, "Where alerts go: a chat webhook, or any URL.", secret=True),
        Option("DBT_RUNNER_ALERT_ON_WARNINGS", values.boolean, "Also alert when a run succeeds with warnings."),
        Option("DBT_RUNNER_MAX_BYTES_BILLED", values.byte_count, "A budget for the whole run, such as 500GB."),
    )
}


@dataclass(repr=False)
class RawSettings:
    """The settings as they were typed, in flags and in the environment. A flag wins; blank means unset."""

    flags: Mapping[str, str]
    env: Mapping[str, str]
    dbt_args: tuple[str, ...] = ()
    command: str = "build"
    pull_request: PullRequest | None = None

    def _find(self, name: str) -> tuple[str, str] | None:
        option = OPTIONS[name]
        if name in self.flags:
            return option.flag, values.tidy(self.flags[name])
        if name in WAYS_TO_SELECT and any(values.tidy(self.flags.get(each, "")) for each in WAYS_TO_SELECT):
            # A flag that selects takes the place of the job's selection, whichever way that is given.
            return None
        found = [(key, values.tidy(self.env[key])) for key in option.variables if key in self.env]
        return max(found, key=lambda pair: bool(pair[1]), default=None)

    def text(self, name: str) -> str | None:
        found = self._find(name)
        return None if found is None else found[1]

    def source(self, name: str) -> str:
        found = self._find(name)
        return found[0] if found else OPTIONS[name].variable

    def label(self, name: str) -> str:
        """The setting and its value, to begin a message with."""
        text = self.text(name) or ""
        # Unreadable vars cannot be masked, since nothing says where a secret among them ends.
        if OPTIONS[name].secret or "DBT_ENV_SECRET" in text:
            return self.source(name)
        mask = Mask()
        mask.add_named(self.env)
        text = mask(text)
        return f"{self.source(name)}={text if len(text) <= 300 else text[:300] + '...'!r}"

    def get(self, name: str, default: Any = None) -> Any:
        if not (text := self.text(name)):
            return default
        try:
            return OPTIONS[name].parse(text)
        except ValueError as problem:
            raise Refused(f"{self.label(name)} {problem}.") from None

    def selection(self, upstream: bool) -> Selection:
        """`upstream` holds unless it is set."""
        return Selection(
            select=self.get("select", ()),
            exclude=self.get("exclude", ()),
            selector=self.get("selector"),
            nodes=self.get("nodes", ()),
            upstream=self.get("upstream", upstream),
            upstream_stop=self.get("upstream_stop", ()),
            sources={name: self.source(name) for name in (*SELECTING, "upstream_stop")},
        )

    def dbt_value(self, flag: str) -> str:
        """Of one of dbt's own flags, or else of its variable."""
        words = [part for word in self.dbt_args for part in (word.split("=", 1) if word.startswith("--") else [word])]
        given = [value for name, value in itertools.pairwise(words) if name == flag]
        texts = (values.tidy(self.env.get(name, "")) for name in variables_of(flag))
        return given[-1] if given else next(filter(None, texts), "")

    def has_dbt_flag(self, flag: str) -> bool:
        return any(word.partition("=")[0] == flag for word in self.dbt_args)

    @property
    def defers(self) -> bool:
        flags = [word for word in self.dbt_args if word in ("--defer", "--no-defer")]
        # dbt still reads the second, which is the older name.
        given = self.dbt_value("--defer") or self.dbt_value("--defer-to-state")
        return flags[-1] == "--defer" if flags else given.lower() in values.YES

    def stored_states(self) -> dict[str, Location]:
        """By dbt's flag: a store's address where dbt expects a folder of artifacts."""
        found = {}
        for flag in ("--state", "--defer-state"):
            text = self.dbt_value(flag)
            is_local_store = (Path(text) / "history").is_dir() and not (Path(text) / "manifest.json").exists()
            if text and ("://" in text or is_local_store):
                try:
                    found[flag] = Location.parse(text).as_folder()
                except ValueError as problem:
                    raise Refused(f"{flag} {text!r} {problem}.") from None
        return found

    def profiles_dir(self, project_dir: Path) -> Path:
        chosen = self.get("profiles_dir")
        candidates: list[Path] = [chosen] if chosen else [Path.cwd(), project_dir, Path("~/.dbt").expanduser()]
        for folder in candidates:
            if (folder / "profiles.yml").is_file():
                return folder
        place = self.label("profiles_dir") if chosen else ", ".join(map(str, dict.fromkeys(candidates)))
        raise Refused(f"There is no profiles.yml in {place}. Set DBT_PROFILES_DIR to the folder that has it.")

    def unknown_variables(self) -> dict[str, str]:
        """Each DBT_RUNNER_* variable that is no setting, and what to say about it."""
        known, complaints = {option.variable for option in OPTIONS.values()}, {}
        for variable, text in self.env.items():
            if variable.startswith(OWN_PREFIX) and variable not in known and text.strip():
                # DBT_RUNNER_SELECT is nearer to DBT_RUNNER_STORE than to what was meant.
                meant = OPTIONS.get(variable.removeprefix(OWN_PREFIX).lower())
                hint = suggest(meant.variable if meant else variable, known, most=1)
                complaints[variable] = f"{variable} is not a setting.{hint}"
        return complaints
