"""A warehouse that remembers where each table's rows came from, and notes whatever two runs do out of turn."""

import itertools
from dataclasses import dataclass, field
from types import SimpleNamespace

from runner.warehouse.base import Description

STAGE, CHECK, MART = "model.sim.stage", "test.sim.check", "model.sim.mart"
OTHER, LOG, APART = "model.sim.other", "model.sim.log", "model.sim.apart"
RAW, HOOK = "source.sim.raw", "operation.sim.end"
# LOG is a blind append of the triggers.
PARENTS = {STAGE: [RAW], CHECK: [STAGE], MART: [STAGE], OTHER: [STAGE], LOG: [STAGE], APART: [RAW], RAW: [], HOOK: []}


@dataclass(frozen=True)
class Table:
    # How many uploads its source had seen, and the vars of all the runs whose work is in it.
    uploads: int
    vars: frozenset
    rows: tuple = (1,)
    stamp: int = 0


@dataclass
class Query:
    node: str
    invocation: str
    ends_at: float
    reads: list = field(default_factory=list)
    succeeded: bool = False
    is_running: bool = True


class SimulatedWarehouse:
    """`fails(node)` and `seconds(node)` decide how a query goes. One outlives the dbt that started it."""

    dialect, hashes_rows = "bigquery", False

    def __init__(self, cloud):
        self.queries = []
        self.jobs = {}
        self._job_numbers = itertools.count()
        self.tables = {RAW: Table(0, frozenset())}
        self.tested = set()
        # For each build that was good from end to end: the uploads that all of it had seen, and its triggers.
        self.complete = []
        self.fails = lambda node: False
        self.seconds = lambda node: cloud.random.uniform(0.1, 0.6)
        self.billed = 0
        self._cloud = cloud
        self._last_write, self._last_use = {}, {}

    @property
    def running(self):
        return [query for query in self.queries if query.is_running]

    def load_source(self):
        uploads = self.tables[RAW].uploads + 1
        self.tables[RAW] = Table(uploads, frozenset(), stamp=uploads)
        return uploads

    def begin(self, node, invocation, ticket, dbt_vars, new_rows):
        cloud, reads = self._cloud, [parent for parent in PARENTS[node] if parent != RAW]
        for other in (other for other in self.running if other.invocation != invocation):
            if other.node == node != CHECK:
                cloud.violations.append(f"{node} has two writers at {cloud.time:.1f}")
            elif other.node in reads or node in other.reads:
                cloud.violations.append(f"a table is read while it is written, at {cloud.time:.1f}")
        for table in reads:
            self.note_use(table, ticket)
        if node not in (CHECK, HOOK):
            self.note_use(node, ticket, writes=True)
        query = Query(node, invocation, cloud.time + self.seconds(node), reads)
        source = self.tables.get(next(iter(PARENTS[node]), RAW))
        self.queries.append(query)
        cloud.scheduler.at(query.ends_at, lambda: self._end(query, source, dbt_vars, new_rows))
        return query

    def _end(self, query, source, dbt_vars, new_rows):
        if not query.is_running:
            return
        query.is_running, query.succeeded = False, bool(source) and not self.fails(query.node)
        if query.succeeded and query.node == CHECK:
            self.tested.add(source)
        elif query.succeeded and query.node != HOOK:
            rows = (*(self.tables[LOG].rows if LOG in self.tables else ()), *new_rows) if query.node == LOG else (1,)
            if len(set(rows)) < len(rows):
                self._cloud.violations.append("an append was doubled")
            self.tables[query.node] = Table(source.uploads, source.vars | {dbt_vars}, rows, 1000 + len(self.queries))

    def note_use(self, table, ticket, writes=False):
        """Uses that conflict must come in the order of their tickets, as if the runs had gone one after another."""
        if ticket < (self._last_use if writes else self._last_write).get(table, 0):
            self._cloud.violations.append(f"{table} was used out of ticket order, at {self._cloud.time:.1f}")
        self._last_use[table] = max(ticket, self._last_use.get(table, 0))
        if writes:
            self._last_write[table] = ticket

    def has_built(self, uploads=0, uri=None, within=None):
        builds = self.complete[:within]
        return any(seen >= uploads and (uri is None or uri in triggers) for seen, triggers in builds)

    def has_served(self, upload, within=None):
        """`within` counts only so many of the first complete builds."""
        return self.has_built(upload.number, f"gs://sim/{upload.name}", within)

    def client(self, run):
        def cancel_jobs(invocation, warn=None):
            run.process.pause(0.1)
            doomed = [query for query in self.running if query.invocation == invocation["id"]]
            for query in doomed:
                query.is_running = False
            return len(doomed)

        return SimpleNamespace(account=None, cancel_jobs=cancel_jobs, cancel_orphans=cancel_jobs)

    # As the ledger's catalog.

    def hidden_functions(self):
        return frozenset()

    def resolve(self, name, within=None):
        return name

    def table(self, name, count_rows):
        if (table := self.tables.get(name[0])) is None:
            return Description("missing", "missing")
        return Description("table", str(table.stamp), "id", str(len(table.rows)), len(table.rows))

    def new_job(self):
        return f"job {next(self._job_numbers)}"

    def has_landed(self, job, table):
        query = self.jobs.get(job)
        return None if query and query.is_running else bool(query and query.succeeded)

    def today(self, zone):
        return "today"
