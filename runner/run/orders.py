"""From the settings to what a worker is told: its order and its environment."""

import sys
from collections.abc import Mapping
from typing import Any

from runner.project.names import PER_RUN_VARIABLES, TRIGGERS_VARIABLE
from runner.protocol import BuildOrder, Command, Order
from runner.settings import Settings
from runner.settings.options import OPTIONS, dbt_spellings

_WINDOW = ("DBT_EVENT_TIME_START", "DBT_EVENT_TIME_END")


def order_for(command: Command, settings: Settings, build: BuildOrder | None, more_args: list[str]) -> Order:
    args = ["--project-dir", str(settings.project_dir), "--profiles-dir", str(settings.profiles_dir)]
    args += ["--target", settings.target] if settings.target else []
    args += ["--vars", _one_line(settings.vars)] if settings.vars else []
    settings_variables = (option.variables for option in OPTIONS.values() if option.name != "target")
    return Order(
        command=command,
        project_dir=str(settings.project_dir),
        target=settings.target,
        common_args=args,
        build_args=[*(["--full-refresh"] if settings.full_refresh else []), *settings.dbt_args, *more_args],
        selection=settings.selection,
        per_run_variables=sorted(PER_RUN_VARIABLES.union(*settings_variables, *map(dbt_spellings, _WINDOW))),
        before=settings.before,
        after=settings.after,
        pull_request=settings.pull_request,
        build=build,
    )


def environment_for(settings: Settings) -> dict[str, str]:
    """dbt would read the runner's settings again, untidied, so it gets only their checked values."""
    is_a_variable = any(settings.env.get(name, "").strip() for name in OPTIONS["full_refresh"].variables)
    checked = {
        "project_dir": str(settings.project_dir),
        "profiles_dir": str(settings.profiles_dir),
        "target": settings.target,
        "full_refresh": "true" if settings.full_refresh and is_a_variable else None,
    }
    withheld = [option for option in OPTIONS.values() if option.secret or option.name in checked]
    names = {variable for option in withheld for variable in option.variables}
    env = {name: value for name, value in settings.env.items() if name not in names}
    env |= {OPTIONS[name].variable: value for name, value in checked.items() if value}
    return env | {TRIGGERS_VARIABLE: "[]", "PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1"}


def _one_line(dbt_vars: Mapping[str, Any]) -> str:
    import yaml

    return yaml.safe_dump(
        dict(dbt_vars), sort_keys=False, allow_unicode=True, default_flow_style=True, width=sys.maxsize
    ).strip()
