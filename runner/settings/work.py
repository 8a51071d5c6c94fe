"""What a run was asked to do, in words that tell one job from another in the history."""

from dataclasses import replace

from runner.execution import Execution
from runner.logs.masking import Mask
from runner.outcome import Refused
from runner.project.plan import OPERATION, STEP_COMMANDS, display_name
from runner.records import digest
from runner.settings.job import filters_of, has_other_values
from runner.settings.options import OPTIONS, SELECTING, RawSettings
from runner.settings.steps import step_alone

ONE_OFF = "one-off"
_LONGEST = 120
_SELECTING = {each for name in SELECTING for each in OPTIONS[name].variables}


def describe_work(raw: RawSettings, execution: Execution, mask: Mask) -> str:
    """It never fails, so that a run with a bad setting counts against its job. Vars may hold a date, so stay out."""

    def words(name: str) -> list[str]:
        try:
            value = raw.get(name, ())
        except Exception:
            return sorted((raw.text(name) or "").split())
        return sorted(set(map(str, value))) if isinstance(value, tuple | list) else [str(value)]

    is_one_off = has_other_values(raw)
    # Masked first, since a secret with a space in it would be taken apart.
    raw = RawSettings(mask(dict(raw.flags)), mask(dict(raw.env)), tuple(mask(raw.dbt_args)), raw.command)
    if raw.command in STEP_COMMANDS:
        # As in dbt, only its own flags select.
        raw = replace(raw, env={name: value for name, value in raw.env.items() if name not in _SELECTING})
    filters = filters_of(raw)
    chosen = [*words("select"), *(f"selector:{name}" for name in words("selector")), *map(display_name, words("nodes"))]
    clauses = {
        "except": words("exclude"),
        "only": sorted(filters["resource_types"]),
        "without": sorted(filters["exclude_resource_types"]),
        "target": words("target"),
        # Airflow may give one Cloud Run job another trigger each day.
        "trigger": [] if execution.job else words("trigger"),
    }
    head = chosen if raw.command == "build" else ["dbt", command_of(raw), *chosen]
    parts = [" ".join(head) or "all models", *(" ".join([word, *rest]) for word, rest in clauses.items() if rest)]
    parts += ["no upstream"] * (words("upstream") == ["False"]) + ["backfill"] * bool(filters["event_time_start"])
    parts += [flag for flag in ("--empty", "--sample") if raw.has_dbt_flag(flag)]
    text: str = mask(", ".join(parts)).encode(errors="replace").decode()
    text = text if len(text) <= _LONGEST else f"{text[: _LONGEST - 12]}... {digest(text)[:8]}"
    return f"{text}, {ONE_OFF}" if is_one_off else text


def command_of(raw: RawSettings) -> str:
    try:
        return step_alone(OPERATION, raw.dbt_args)[0].name if raw.command == OPERATION else raw.command
    except Refused:
        return raw.command
