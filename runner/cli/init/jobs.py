"""The jobs that `init` proposes: one for each schedule that the project names, and one for all that those leave.

Each is judged by the plan that the runner makes of it, never by the words of its selection.
"""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import PurePath
from typing import Protocol

from runner.outcome import Refused
from runner.phrases import count, some
from runner.project.plan import Plan, Selection, display_name, is_test, kind_of, reachable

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
_REST = Schedule(_DAY, "rest", "0 6 * * *")


class Node(Protocol):
    fqn: list[str]
    tags: list[str]
    original_file_path: str


@dataclass(frozen=True)
class Graph:
    nodes: Mapping[str, Node]
    # The models, seeds, snapshots and functions that are stored.
    tables: set[str]
    blind_appends: set[str]
    parents: Mapping[str, list[str]]
    selectors: list[str]
    # The tables whose hooks empty or mark their input.
    draining: set[str] = field(default_factory=set)
    incremental: set[str] = field(default_factory=set)
    # The tables that read themselves, or whose hooks copy their rows.
    logged: set[str] = field(default_factory=set)

    @cached_property
    def histories(self) -> set[str]:
        return self.logged | {table for table in self.tables if kind_of(table) == "snapshot"}

    @cached_property
    def above(self) -> Callable[[str], set[str]]:
        """A node's table and those above it, but no seeds."""
        tables = {table for table in self.tables if kind_of(table) != "seed"}
        return cache(lambda node: reachable([node], self.parents.__getitem__) & tables)


@dataclass(frozen=True)
class Proposal:
    # Each job's settings, by its name.
    jobs: dict[str, dict[str, str]] = field(default_factory=lambda: {"daily": {"schedule": _REST.cron}})
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Job:
    schedule: Schedule
    selection: Selection
    plan: Plan

    @property
    def named(self) -> set[str]:
        return {node.unique_id for node in self.plan.nodes if node.is_named}

    @property
    def settings(self) -> dict[str, str]:
        texts = {key: " ".join(getattr(self.selection, key)) for key in ("select", "exclude", "upstream_stop")}
        return {key: text for key, text in {"selector": self.selection.selector, **texts}.items() if text}


@dataclass
class Proposer:
    _graph: Graph
    # It gives a selection's outline, or raises Refused.
    _plan: Callable[[Selection], Plan]
    _notes: list[str] = field(default_factory=list)

    @cached_property
    def _tags(self) -> dict[str, Schedule]:
        tags = sorted({tag for table in self._graph.tables for tag in self._graph.nodes[table].tags})
        return {tag: schedule for tag in tags if (schedule := schedule_for(tag, is_tag=True))}

    def propose(self) -> Proposal:
        scheduled = self._scheduled()
        jobs = dict(scheduled)
        for name, job in scheduled.items():
            jobs[name] = self._bounded(job, [*jobs.values()])
        everything = _planned([self._try(_REST, Selection(("fqn:*",)))])
        # A job with no selection of its own follows the default selector, as dbt does.
        wanted = _planned([self._try(_REST, Selection())]) or everything
        wanted = {node for node in wanted if node in self._graph.tables or is_test(node)}
        self._add_rest(wanted - _planned(jobs.values()), jobs)
        dropped = wanted - _planned(jobs.values())
        for name in jobs:
            jobs[name] = self._in_step(name, jobs)
        # One job may have left a table to another that now stops below it, or excluded what its own test reads.
        self._add_rest((dropped | wanted & self._graph.tables) - _planned(jobs.values()), jobs)
        if listed := self._list(outside := everything - _planned(jobs.values())):
            why = " The project's default selector leaves them out." * wanted.isdisjoint(outside)
            self._notes.append(f"No job runs {listed}.{why}")
        jobs = {name: self._naming_drains(name, job) for name, job in jobs.items()}
        settings = {name: jobs[name].settings | {"schedule": cron} for name, cron in self._crons(jobs).items()}
        return Proposal(settings or Proposal().jobs, list(dict.fromkeys(self._notes)))

    def _add_rest(self, left: set[str], jobs: dict[str, _Job]) -> None:
        if left and (rest := self._rest(left, [*jobs.values()])):
            name = _free_name("rest" if jobs else "daily", jobs)
            if jobs:
                self._notes.append(f"No schedule reaches {self._list(left)}. The job {name} runs them daily.")
            if rest.selection.select:
                self._notes.append(f"The job {name} lists its nodes, so add to it each new one that has no schedule.")
            jobs[name] = rest

    def _try(self, schedule: Schedule, selection: Selection, label: str = "") -> _Job | None:
        try:
            if (job := _Job(schedule, selection, self._plan(selection))).named:
                return job
            cause = "All that it selects is also excluded."
        except Refused as refusal:
            cause = str(refusal)
        self._notes += [f"init cannot plan {label}, and proposes no job for it: {cause}"] * bool(label)
        return None

    def _scheduled(self) -> dict[str, _Job]:
        """Fastest first, and with no boundary yet. A blind append goes to the first job that names it."""
        graph, tagged = self._graph, defaultdict[Schedule, set[str]](set)
        # A selector that is named like a tag usually refines it.
        for tag in self._tags.keys() - graph.selectors:
            tagged[self._tags[tag]].add(_term("tag", tag))
        asked = [(each, name, Selection(selector=name)) for name in graph.selectors if (each := schedule_for(name))]
        asked += [(each, each.name, Selection(tuple(sorted(terms)))) for each, terms in tagged.items()]
        jobs: dict[str, _Job] = {}
        for schedule, name, selection in sorted(asked, key=lambda each: each[0]):
            if not (job := self._try(schedule, selection, name)):
                continue
            # A selector for the same schedule may be how a tag's nodes are built.
            peers = [other for other in jobs.values() if other.schedule == schedule]
            if selection.select and job.named <= _named(peers):
                continue
            if taken := job.named & graph.blind_appends & _named(jobs.values()):
                job = self._try(schedule, replace(selection, exclude=self._terms(taken, taken)), name)
                self._notes.append(f"The job {name} excludes {self._list(taken)}, to which another job appends.")
            jobs |= {_free_name(name, jobs): job} if job else {}
        return jobs

    def _bounded(self, job: _Job, jobs: list[_Job]) -> _Job:
        """It stops at slower tags, at snapshots and appends that others build as often, and at every blind append.

        A slower selector is no boundary, since it may well select what this job needs fresh.
        """
        graph, named, parents, minutes = self._graph, job.named, job.plan.parents, job.schedule.minutes
        slower = [tag for tag, schedule in self._tags.items() if schedule.minutes > minutes]
        tagged = {tag: {table for table in graph.tables if tag in graph.nodes[table].tags} for tag in slower}
        histories = {each.unique_id for each in job.plan.nodes if each.appends or each.unique_id in graph.histories}
        often = [other for other in jobs if other.schedule.minutes <= minutes]
        histories &= _named(often)
        # One that no job names belongs to the fastest that needs it.
        faster = itertools.takewhile(lambda other: other is not job, often)
        histories |= graph.draining & (_named(often) | _planned(faster))
        foreign = (_named(jobs) & set().union(*tagged.values()) | histories | graph.blind_appends) - named
        met = reachable(named, lambda node: () if node in foreign else parents[node]) & foreign
        # Tags are listed even if nothing meets them yet, so that they hold for new models.
        tags = [tag for tag in slower if tagged[tag] <= _named(jobs)]
        covered = {table for tag in tags for table in tagged[tag]}
        stop = (*(_term("tag", tag) for tag in tags), *self._terms(met - covered, foreign))
        # A missing blind append refuses a job, so on an empty warehouse two jobs could wait for each other's.
        needed = reachable(graph.tables - named, graph.parents.__getitem__)
        barred = graph.blind_appends & parents.keys() - named if named & graph.blind_appends & needed else set()
        # So does another job's missing incremental model below one.
        lasting = (graph.incremental | graph.histories) & foreign & parents.keys()
        barred |= {node for node in lasting if not barred.isdisjoint(reachable([node], parents.__getitem__))}
        job = self._narrowed(job, stop, self._terms(barred, barred))
        # The ancestors of an excluded node are planned too, though no named node may lead to them.
        return self._narrowed(job, self._terms(_planned([job]) & foreign, foreign))

    def _in_step(self, name: str, jobs: dict[str, _Job]) -> _Job:
        """An added table would mix a stop's old rows with new ones, and an incremental one could pass rows for good."""
        graph, job, others = self._graph, jobs[name], [jobs[other] for other in jobs if other != name]

        lagging, ahead = self._lagging, self._ahead
        faster = (other for other in others if other.schedule.minutes <= job.schedule.minutes)
        theirs = ahead(job, graph.incremental & _named(others) | graph.tables & _named(faster)) - job.named
        job = self._narrowed(job, self._terms(theirs, theirs))
        if job.selection.select and (needed := self._to_keep_up(job)):
            self._notes.append(f"The job {name} also selects {self._list(needed)}, for an incremental model below.")
            job = self._widened(job, needed)
        often = [other for other in others if other.schedule.minutes <= max(_DAY, job.schedule.minutes)]
        theirs = {
            node for node in ahead(job) - job.named if any(lagging(node, other) < lagging(node, job) for other in often)
        }
        job = self._narrowed(job, self._terms(theirs, theirs))
        if listed := self._list({node for node in graph.incremental & _planned([job]) if lagging(node, job)}):
            self._notes.append(f"The job {name} builds {listed} below a stop. Check that it takes in late rows.")
        return job

    def _lagging(self, node: str, job: _Job) -> set[str]:
        return self._graph.above(node) - job.plan.parents.keys()

    def _ahead(self, job: _Job, among: set[str] | None = None) -> set[str]:
        """Nobody has chosen the schedule of what `rest` names."""
        chosen = set() if job.schedule is _REST else job.named
        tables = self._graph.incremental if among is None else among
        return {node for node in tables & _planned([job]) - chosen if self._lagging(node, job)}

    def _to_keep_up(self, job: _Job) -> set[str]:
        once = self._graph.blind_appends | self._graph.draining | self._graph.histories
        return set[str]().union(*filter(once.isdisjoint, (self._lagging(node, job) for node in self._ahead(job))))

    def _naming_drains(self, name: str, job: _Job) -> _Job:
        """A run refuses to add such a table unasked."""
        if not (added := self._graph.draining & _planned([job]) - job.named):
            return job
        self._notes.append(f"Building {self._list(added)} may use up rows, so keep the readers in the job {name}.")
        if not job.selection.select:
            self._notes.append(f"Add {self._list(added)} to the selection of the job {name}, or it may be refused.")
            return job
        return self._widened(job, added)

    def _widened(self, job: _Job, nodes: set[str]) -> _Job:
        selection = replace(job.selection, select=job.selection.select + self._terms(nodes, nodes))
        return _Job(job.schedule, selection, self._plan(selection))

    def _narrowed(self, job: _Job, stop: tuple[str, ...], exclude: tuple[str, ...] = ()) -> _Job:
        old = job.selection
        selection = replace(old, upstream_stop=old.upstream_stop + stop, exclude=old.exclude + exclude)
        return job if selection == old else _Job(job.schedule, selection, self._plan(selection))

    def _rest(self, left: set[str], jobs: list[_Job]) -> _Job | None:
        """An exclusion takes in new models too, but drops each test that reads an excluded one."""
        often = [job for job in jobs if job.schedule.minutes <= _DAY]
        exclude = tuple("+" * (job in often) + term for job in jobs for term in job.selection.select)
        if rest := self._try(_REST, Selection(exclude=exclude)):
            rest = self._bounded(rest, jobs)
            # It may name nothing that the others build or wait for, and leave no ancestor to a slower job.
            theirs = _planned(jobs).union(*(job.plan.stops for job in jobs)) & self._graph.tables
            kept_up = _planned(often) | _named(job for job in jobs if job.selection.select)
            is_apart = theirs.isdisjoint(rest.named) and not self._to_keep_up(rest)
            if left <= (own := _planned([rest])) and is_apart and self._read_by(own) <= kept_up:
                return rest
        # Most tests come with their models, so only the others are named.
        rest = None
        for nodes in (left & self._graph.tables, left):
            if missing := nodes - _planned([rest]):
                select = (*(rest.selection.select if rest else ()), *self._terms(missing, left))
                rest = self._try(_REST, Selection(select), "the nodes that have no schedule")
                rest = rest and self._bounded(rest, jobs)
        return rest

    def _terms(self, nodes: set[str], allowed: set[str]) -> tuple[str, ...]:
        """Terms for `nodes` that name no table outside `allowed`: whole tags and folders, then single nodes."""
        groups, terms, left = defaultdict[str, set[str]](set), [], set(nodes)
        for unique_id, node in self._graph.nodes.items():
            # dbt matches the start of a node's path, with or without the package, and its bare name.
            paths = [".".join(node.fqn[start:end]) for start in (0, 1) for end in range(start + 1, len(node.fqn) + 1)]
            paths.append(display_name(unique_id).partition(".")[0])
            folders = [f"fqn:{path}" for path in paths if re.fullmatch(r"[\w.-]+", path)]
            for term in (*folders, *(_term("tag", tag) for tag in node.tags)):
                groups[term].add(unique_id)
        for term, members in sorted(groups.items(), key=lambda item: (-len(item[1]), item[0])):
            if len(members & left) > 1 and members & self._graph.tables <= allowed:
                terms.append(term)
                left -= members
        words = Counter(word for node in self._graph.nodes.values() for word in set(node.fqn))
        for unique_id in sorted(left):
            node, name = self._graph.nodes[unique_id], display_name(unique_id)
            exact = f"{_term('fqn', '.'.join(node.fqn))},{_term('file', PurePath(node.original_file_path).name)}"
            terms.append(name if words[name] == 1 and name.isidentifier() else exact)
        return tuple(terms)

    def _crons(self, jobs: dict[str, _Job]) -> dict[str, str]:
        """A job that runs at most daily starts after each such job whose tables it reads."""
        tables, crons = self._graph.tables, {name: job.schedule.cron for name, job in jobs.items()}
        reads, unnamed = {}, tables - _named(jobs.values())
        writes = {name: _planned([job]) & (job.named | unnamed) for name, job in jobs.items()}
        for name, job in jobs.items():
            read = self._read_by(_planned([job]))
            reads[name] = [other for other in jobs if read & writes[other]]
            if reads[name]:
                self._notes.append(f"The job {name} reads {self._list(read)} as last built by {some(reads[name])}.")
        self._notes += ["Run each job once before those that read its tables."] * any(reads.values())
        timed = {name for name, job in jobs.items() if job.schedule.minutes >= _DAY}
        before = {name: reachable([name], lambda each: timed.intersection(reads[each])) for name in sorted(timed)}
        for name in sorted(before, key=lambda name: len(before[name])):
            minute, hour, days = crons[name].split(" ", 2)
            if circle := sorted(other for other in before[name] & {*reads[name]} if name in before[other]):
                self._notes.append(f"The jobs {name} and {some(circle)} read each other, so one gets older rows.")
            hours = [int(crons[other].split()[1]) + 1 for other in timed.intersection(reads[name]) - {*circle}]
            crons[name] = f"{minute} {max([int(hour), *hours])} {days}"
        return crons

    def _read_by(self, planned: set[str]) -> set[str]:
        """The tables that a plan reads and does not build, if need be through an excluded ephemeral model."""
        others = self._graph.tables - planned
        return reachable(planned, lambda node: () if node in others else self._graph.parents[node]) & others

    def _list(self, nodes: set[str]) -> str:
        kinds = {"table": nodes & self._graph.tables, "test": set(filter(is_test, nodes))}
        names = {kind: sorted(map(display_name, each)) for kind, each in kinds.items() if each}
        return " and ".join(f"{count(len(each), kind)} ({some(each)})" for kind, each in names.items())


def _planned(jobs: Iterable[_Job | None]) -> set[str]:
    return {node.unique_id for job in jobs if job for node in job.plan.nodes}


def _named(jobs: Iterable[_Job]) -> set[str]:
    return {node for job in jobs for node in job.named}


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
    # A full refresh comes on top of its nodes' own schedule.
    if _NEGATIONS & {*words} or re.search("full.?refresh", name.lower()) or (is_tag and len(words) > 1):
        return None
    return next((schedule for schedule in _NAMED if schedule.name in words), None)


def _term(method: str, value: str) -> str:
    """dbt splits a selection at spaces and commas, and reads ? as any one character."""
    return f"{method}:" + re.sub(r"[\s,+\[\]]", "?", value)


def _free_name(wanted: str, taken: Mapping[str, object]) -> str:
    plain = re.sub(r"[^a-z0-9]+", "-", wanted.lower()).strip("-")
    names = [plain[:24].strip("-"), *(f"{plain[:20].strip('-')}-{number}" for number in range(2, len(taken) + 2))]
    return next(name for name in names if name not in taken)
