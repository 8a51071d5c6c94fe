"""The jobs that `init` proposes: one for each schedule that the project names, and one for all other models."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from runner.phrases import some

_DAY = 24 * 60
# The words that can stand beside a schedule in a tag. Beside any other, as in monthly_revenue, it describes the data.
_ABOUT_SCHEDULES = {"build", "cadence", "cron", "dag", "dbt", "freq", "frequency", "interval", "job", "refresh", "run"}
_ABOUT_SCHEDULES |= {"runs", "sched", "schedule", "scheduled", "update"}
_NEGATIONS = {"no", "not", "non", "skip", "exclude", "except", "without"}
_INTERVAL = re.compile(r"(every)?(\d+)(m|mins?|minutes?|h|hrs?|hours?|hourly)")


@dataclass(frozen=True, order=True)
class Schedule:
    minutes: int
    name: str
    cron: str


_NAMED = (
    Schedule(60, "hourly", "0 * * * *"),
    Schedule(_DAY, "nightly", "15 2 * * *"),
    Schedule(_DAY, "daily", "15 6 * * *"),
    Schedule(7 * _DAY, "weekly", "30 3 * * SUN"),
    Schedule(30 * _DAY, "monthly", "45 4 1 * *"),
)


@dataclass(frozen=True)
class Selector:
    definition: Any
    is_default: bool
    selected: set[str]


@dataclass(frozen=True)
class Graph:
    # The tags of each model, seed and snapshot that is stored, by its id.
    tags: Mapping[str, list[str]] = field(default_factory=dict)
    parents: Mapping[str, list[str]] = field(default_factory=dict)
    # The default one, and those named like a schedule.
    selectors: Mapping[str, Selector] = field(default_factory=dict)

    def unbuilt_by(self, selected: Iterable[str]) -> set[str]:
        built, waiting = set(), list(selected)
        while waiting:
            if (node := waiting.pop()) not in built:
                built.add(node)
                waiting += self.parents.get(node, [])
        return self.tags.keys() - built


@dataclass(frozen=True)
class _Job:
    schedule: Schedule
    setting: dict[str, str]
    selected: set[str]
    # The selection as another job can write it. If it is not exact, it takes in what a selector excludes.
    terms: list[str]
    is_exact: bool = True


class Proposal(NamedTuple):
    # Each job's settings, by its name.
    jobs: dict[str, dict[str, str]]
    notes: list[str]


def propose(graph: Graph) -> Proposal:
    scheduled, jobs, notes = _scheduled(graph), {}, []
    for name, job in scheduled.items():
        slower = (other for other in scheduled.values() if other.schedule.minutes > job.schedule.minutes)
        stop = _union(term for other in slower for term in other.terms)
        jobs[name] = job.setting | {"upstream_stop": stop, "schedule": job.schedule.cron}

    left = graph.unbuilt_by(node for job in scheduled.values() for node in job.selected)
    # A job with no selection of its own follows the default selector, as dbt does.
    default = next((selector for selector in graph.selectors.values() if selector.is_default), None)
    outside = left & graph.unbuilt_by(default.selected) if default else set()
    if not scheduled:
        jobs["daily"] = {"schedule": "0 6 * * *"}
    elif left - outside:
        exclude = _union(term for job in scheduled.values() if job.is_exact for term in job.terms)
        name = _free_name("rest", jobs)
        jobs[name] = {"exclude": exclude, "schedule": "0 6 * * *"}
        notes.append(
            f"No schedule's tag or selector reaches {_describe(left - outside, graph)}. The job {name} builds them "
            "daily. It reads the other jobs' tables, so run those once first."
        )
    if outside:
        notes.append(f"No job builds {_describe(outside, graph)}. The project's default selector leaves them out.")
    return Proposal({name: {key: value for key, value in job.items() if value} for name, job in jobs.items()}, notes)


def schedule_for(name: str, is_tag: bool = False) -> Schedule | None:
    """The schedule that a selector's or tag's name suggests."""
    words = [word for word in re.findall(r"[^\W_]+", name.lower()) if word not in _ABOUT_SCHEDULES]
    if interval := _INTERVAL.fullmatch("".join(words)):
        number, unit = int(interval[2]), interval[3]
        # Without a word for it, 12m could be months.
        if unit[0] == "m" and 0 < number < 60 and (unit != "m" or interval[1]):
            return Schedule(number, f"{number}min", f"*/{number} * * * *")
        if unit[0] == "h" and 0 < number < 24:
            return Schedule(60 * number, f"{number}h", f"0 */{number} * * *")
    if _NEGATIONS & {*words} or (is_tag and len(words) > 1):
        return None
    return next((schedule for schedule in _NAMED if schedule.name in words), None)


def _scheduled(graph: Graph) -> dict[str, _Job]:
    jobs: dict[str, _Job] = {}
    for name, selector in sorted(graph.selectors.items()):
        if schedule := schedule_for(name):
            terms, is_exact = _terms(selector.definition), "'exclude':" not in str(selector.definition)
            jobs[_free_name(name, jobs)] = _Job(schedule, {"selector": name}, selector.selected, terms, is_exact)
    # A selector that is named like a tag usually refines it.
    tags = sorted({tag for tags in graph.tags.values() for tag in tags} - graph.selectors.keys())
    schedules = {tag: schedule for tag in tags if (schedule := schedule_for(tag, is_tag=True))}
    for schedule in sorted(set(schedules.values())):
        own = [tag for tag in schedules if schedules[tag] == schedule]
        selected = {node for node, tags in graph.tags.items() if not set(tags).isdisjoint(own)}
        # A selector for the same schedule may be how these are built.
        if not any(job.schedule == schedule and selected <= job.selected for job in jobs.values()):
            terms = [_term("tag", tag) for tag in own]
            jobs[_free_name(schedule.name, jobs)] = _Job(schedule, {"select": _union(terms)}, selected, terms)
    return dict(sorted(jobs.items(), key=lambda item: item[1].schedule))


def _terms(definition: Any) -> list[str]:
    """What a selector names. Ancestors are shared between schedules, and a build of everything is no boundary."""
    match definition:
        case {"union": parts}:
            return [term for part in parts for term in _terms(part)]
        case {"intersection": parts}:
            each = [_terms(part) for part in parts if "exclude" not in part or "method" in part]
            return [",".join(terms[0] for terms in each)] if all(len(terms) == 1 for terms in each) else []
        case {"method": method, "value": value} if value != "*":
            children = f"+{definition.get('children_depth') or ''}" if definition.get("children") else ""
            return [_term(method, str(value)) + children]
    return []


def _term(method: str, value: str) -> str:
    """dbt splits a selection at spaces and commas, and reads ? as any one character."""
    return f"{method}:" + re.sub(r"[\s,+\[\]]", "?", value)


def _union(terms: Iterable[str]) -> str:
    return " ".join(dict.fromkeys(terms))


def _free_name(wanted: str, taken: Mapping[str, object]) -> str:
    plain = re.sub(r"[^a-z0-9]+", "-", wanted.lower()).strip("-")
    names = [plain[:24].strip("-"), *(f"{plain[:20].strip('-')}-{number}" for number in range(2, len(taken) + 2))]
    return next(name for name in names if name not in taken)


def _describe(nodes: set[str], graph: Graph) -> str:
    names = sorted(node.split(".", 2)[2] for node in nodes)
    return f"{len(nodes):,} of the {len(graph.tags):,} models, seeds and snapshots ({some(names)})"
