"""What makes two attempts the same request."""

import msgspec

from runner.execution import Execution
from runner.project.fingerprint import Code
from runner.project.names import PER_RUN_VARIABLES, SECRET_PREFIX
from runner.project.plan import Step
from runner.records import digest
from runner.settings import Settings
from runner.settings.options import OPTIONS, OWN_PREFIX, dbt_spellings
from runner.settings.triggers import TriggerSet
from runner.store.location import Location

_OUTPUT_SETTINGS = ("DBT_LOG_", "DBT_DEBUG", "DBT_QUIET", "DBT_TARGET_PATH", "DBT_USE_COLORS")
_NO_EFFECT_ON_DATA = (*(name for each in _OUTPUT_SETTINGS for name in dbt_spellings(each)), OWN_PREFIX, SECRET_PREFIX)
_PHRASES = {
    "code": "the project's code",
    "versions": "the version of dbt or dbt-runner",
    "flags": "dbt's flags",
    "path": "the project's path",
}


class Setup(msgspec.Struct, frozen=True):
    """A digest of each thing that decides what a build gives. The stored names are part of the store's format."""

    code: str = msgspec.field(name="the project's code")
    versions: str = msgspec.field(name="the version of dbt or dbt-runner")
    target: str = msgspec.field(name="the target")
    selection: str = msgspec.field(name="the selection")
    vars: str = msgspec.field(name="the vars")
    flags: str = msgspec.field(name="dbt's flags")
    environment: str = msgspec.field(name="the environment")

    @property
    def id(self) -> str:
        return digest(msgspec.structs.astuple(self)[: len(Setup.__struct_fields__)])


class Request(msgspec.Struct, frozen=True):
    """What was asked for. Mending the code does not make it another request."""

    # The triggers' generations, or else who asked.
    trigger: str
    selection: str
    vars: str

    @classmethod
    def of(cls, setup: Setup, trigger: str) -> "Request":
        return cls(trigger, setup.selection, setup.vars)

    @property
    def id(self) -> str:
        return digest(msgspec.structs.astuple(self))


class AttemptResult(msgspec.Struct, frozen=True):
    """How one attempt went."""

    failed: bool = False
    # It built a node that no attempt had built.
    advanced: bool = False


def differences(before: dict[str, str], now: dict[str, str]) -> str:
    """The parts of a `Setup` that differ, in words. Empty if none does."""
    changed = [part for part, value in now.items() if before.get(part) != value]
    return " and ".join(_PHRASES.get(part, f"the {part}") for part in changed)


def project_variables(settings: Settings, code: Code) -> dict[str, str]:
    """The environment that can change what dbt builds, apart from the runner's own settings."""
    own = {variable for option in OPTIONS.values() for variable in option.variables} | PER_RUN_VARIABLES
    return {
        name: value
        for name, value in settings.env.items()
        if (name in code.env_names or name.startswith("DBT_"))
        and name not in own
        and not name.startswith(_NO_EFFECT_ON_DATA)
    }


def flags_digest(settings: Settings, *others: Step | Location) -> str:
    return digest([settings.full_refresh, settings.dbt_args, *others])


def setup_of(settings: Settings, code: Code) -> Setup:
    return Setup(
        code=code.fingerprint,
        versions=code.versions,
        target=digest([settings.target, code.profile_digest]),
        selection=digest(settings.selection.identity),
        vars=digest(repr(sorted(settings.vars.items()))),
        flags=flags_digest(settings, *settings.before, *settings.after, *settings.next_triggers),
        environment=digest(project_variables(settings, code)),
    )


def trigger_folder(trigger: TriggerSet | None) -> str | None:
    """The folder in the store for the attempts and completion of a trigger's latest request."""
    return f"triggers/{digest(trigger.id)}" if trigger else None


def caller_folder(settings: Settings, execution: Execution) -> str | None:
    """The same for a request that its caller names. None when nothing could ever retry it."""
    if settings.run_key or (execution.on_cloud_run and not settings.trigger):
        return f"requests/{digest([caller_of(settings, execution), settings.selection.identity])}"
    return None


def caller_of(settings: Settings, execution: Execution) -> str:
    return f"key {settings.run_key}" if settings.run_key else f"run {execution.run_id}"
