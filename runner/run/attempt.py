"""One attempt at a request: drive a worker, and judge what it did against the plan."""

import contextlib
import functools
from dataclasses import dataclass
from typing import assert_never

from runner import protocol
from runner.clock import TICK, Grace, Task, allowing
from runner.coordination.claims import OwnTurn
from runner.coordination.lock import HooksLock, Lock
from runner.coordination.orphans import WarehouseJobs
from runner.coordination.tickets import Tickets
from runner.coordination.waits import Waits
from runner.logs import Log
from runner.migrate import stores as migrate
from runner.outcome import Ending, Failed, RunError
from runner.phrases import count, some
from runner.project.names import ARTIFACTS, DOCS_FILES, SOURCES_FILE
from runner.project.plan import NodeResult, Plan, display_name, has_run, is_failure, is_good, kind_of
from runner.protocol import LAPSED_EXIT_CODE, BuildOrder, Question, Renewal
from runner.records import Given
from runner.reporting.archive import Archive
from runner.reporting.node_log import log_node, log_plan
from runner.reporting.record import RunRecord, link_to
from runner.reporting.status import DOCS_PAGE
from runner.run.cache_exchange import ParseCache
from runner.run.conversation import Conversation
from runner.run.orders import order_for, state_arguments
from runner.run.requests import Requests, Serving
from runner.run.services import Services
from runner.run.worker_process import Worker
from runner.settings import Settings
from runner.state.attempts import Attempts
from runner.state.given import add_given
from runner.state.ledger import Ledger
from runner.state.parse_cache import cache_key
from runner.store import Store

# How long an interrupted dbt may take to end, at most and as a share of the lock's life.
_INTERRUPT_SECONDS, _INTERRUPT_SHARE = 2.5, 0.15
_MOST_REASON, _MOST_MESSAGE, _MOST_SQL = 300, 20_000, 100_000


@dataclass
class Context:
    """What the attempts of one run share."""

    settings: Settings
    services: Services
    store: Store
    log: Log
    record: RunRecord
    archive: Archive
    force: bool

    def __post_init__(self) -> None:
        settings, store, execution = self.settings, self.store, self.record.execution
        self._waits = Waits(store.clock, settings.lock_wait, self.log, self.record.note_waits)
        self._tickets = Tickets(store, migrate.StoreLock(store, execution, settings.lock_ttl))
        self.ledger = Ledger(store, execution.token)
        self._go_on_with(settings)

    def _go_on_with(self, settings: Settings) -> None:
        """The trigger decides which lock is the run's, so none may be held."""
        store, execution = self.store, self.record.execution
        self.settings = settings
        self.lock = Lock(store, settings, execution, self._waits, self._tickets)
        self.hooks = HooksLock(self.lock, store.clock)
        self.requests = Requests(settings, execution, self.services, store, self.log)
        self._triggers = self.requests.triggers
        self.record.lease = self.lock.lease.name


class ServeFirst(Exception):
    """Nothing was built, because some of the triggers need a build of their own first."""

    def __init__(self, uris: list[str]) -> None:
        self.uris = set(uris)


class Attempt(Conversation):
    def __init__(
        self, context: Context, settings: Settings, worker: Worker, serving: Serving, attempts: Attempts
    ) -> None:
        super().__init__(worker, context.ledger, context.log)
        self._context, self._settings = context, settings
        self._clock = context.services.clock
        self._record = context.record
        self._lease = context.lock.lease
        self._serving = serving
        self._attempts = attempts
        self._jobs = WarehouseJobs(self._lease, context.services.bigquery, self._clock, context.log)
        self._turn = OwnTurn(context.store, context.lock, self._jobs, context.log, context.ledger.settle, worker.send)
        self._hooks = context.hooks
        key = cache_key(settings, context.requests.setup)
        self._cache = ParseCache(settings.project_dir, key, context.store, worker, context.log)
        self._running: list[str] = []
        self._plan: Plan | None = None
        # Steps can come before the plan, when it depends on what they do.
        self._results: dict[str, NodeResult] = {}
        self._fault: Exception | None = None
        self._interrupted = False
        self._all_good = True

    def run(self) -> None:
        """Return only when every planned node and hook has a good status."""
        lease = self._lease
        with contextlib.closing(self.worker):
            states = state_arguments(self._settings, self._context.services, self.worker, self._log.mask)
            self.worker.send(order_for("build", self._settings, self._order(), states))
            lease.on_renewal = lambda: self.worker.send(Renewal(lease.hard_stop))
            try:
                self._follow()
            finally:
                self._turn.end()
                self._wind_down()
            with allowing(Grace.CLEAN_UP):
                self._cache.finish()
                self._collect_artifacts()
                self._judge()

    def _order(self) -> BuildOrder:
        context, serving, state, execution = self._context, self._serving, self._attempts.state, self._record.execution
        own = context.requests.tokens_by_uri(serving.triggers)
        return BuildOrder(
            run_id=execution.run_id,
            triggers=dict(sorted(({uri: [] for uri in serving.shown} | own).items())),
            pending=context.requests.tokens_of([*serving.triggers, *serving.set_aside]),
            caller=context.requests.caller,
            override=context.settings.override,
            own_variables=tuple(context.settings.own_variables),
            is_refresh=context.settings.full_refresh,
            request=self._attempts.request_id,
            attempt=state.begun,
            first_attempt_at=state.started_at,
            was_complete=serving.was_complete,
            suspects=state.suspects,
            matched=self._attempts.matched,
            reuse=context.settings.reuse,
            audit_columns=list(context.settings.audit_columns),
            force=context.force,
            labels={"job": execution.job, "run": execution.run_id},
            hard_stop=self._lease.hard_stop,
            left_alone={} if context.force else context.requests.left_alone(),
            store_folder=store.path if (store := context.settings.store) and not store.bucket else None,
        )

    def _follow(self) -> None:
        while self.exit_code is None:
            message = self.worker.receive(TICK)
            if message and not isinstance(message, Question):
                self.hear(message)
            self._clock.check_stop()
            self._attempts.publisher.check()
            self._ledger.check()
            self._turn.check()
            self._hooks.check()
            if self._fault:
                raise self._fault
            self._record.meter.check_budget(self._settings.max_bytes_billed)
            self._lease.check()
            if isinstance(message, protocol.MarkTable):
                self._ledger.save_table(message.key, message.table)
            if isinstance(message, protocol.MarkTable | protocol.WantTurn | protocol.WantHooks | protocol.KeepDocs):
                # These wait on storage or on other runs, while the build goes on.
                Task(self._clock, functools.partial(self._answer_or_note_fault, message))
            elif isinstance(message, Question):
                self.answer(message)

    def _answer_or_note_fault(self, question: protocol.AnyQuestion) -> None:
        try:
            self.answer(question)
        except Exception as fault:
            self._fault = fault

    def reply_to(self, question: protocol.AnyQuestion) -> object:
        context = self._context
        match question:
            case protocol.WantCache():
                return self._cache.offer()
            case protocol.WantBaseline():
                job, setup = self._record.execution.job, context.requests.setup
                return migrate.baseline(context.store, job, context.settings, setup, self.worker.give_file)
            case protocol.WantGiven():
                own = (list(map(self._log.mask, names)) for names in (question.own.vars, question.own.variables))
                return add_given(context.store, Given(*own))
            case protocol.WantRecords():
                return context.requests.migration.records(self._ledger.read(question.keys), question.writers)
            case protocol.WantProduction():
                production = Ledger(context.services.store(context.settings.production_store), owner="")
                return protocol.Production(production.read(question.keys), context.archive.earlier_findings().tables)
            case protocol.WantTurn():
                return self._turn.claim(question.claims)
            case protocol.Ready():
                # An earlier build of this run is about to give up its claims.
                self._ledger.settle()
                self._jobs.take_over(question.bigquery, question.invocation_id)
                context.lock.tickets.look_around()
            case protocol.WantHooks():
                self._hooks.acquire(self._jobs)
            case protocol.Planned():
                self._adopt_plan(question)
            case protocol.MarkTable():
                self._ledger.settle([question.key])
            case protocol.KeepDocs():
                parts = (self.worker.take_file(f"docs/{name}") or b"" for name in DOCS_FILES)
                context.archive.keep_docs(parts, self._lease.check)
                self._record.docs = link_to(context.store, DOCS_PAGE)
            case _:
                assert_never(question)
        return None

    def hear(self, news: protocol.News) -> None:
        match news:
            case protocol.Parsed():
                self._cache.note_parse(news)
            case protocol.NodeStarted():
                self._running.append(news.node)
                self._record.update(news.node, {"status": "running"})
                self._log.show_running(self._running)
            case protocol.NodeFinished():
                self._note_result(news)
            case protocol.Billed():
                self._record.meter.add(news.bytes_billed, news.slot_ms, news.is_bound)
                self._attempts.note_bytes(news.bytes_billed, news.is_bound)
            case protocol.SaveTable():
                self._ledger.save_table(news.key, news.table)
            case protocol.SaveTest():
                self._ledger.save_test(news.key, news.test, news.passed, news.is_last)
            case protocol.Suspects():
                self._attempts.note_suspects(news.keys)
            case protocol.ClaimsChanged():
                self._turn.change(news)
            case protocol.Awaiting():
                self._turn.await_tables(news)
            case protocol.HooksDone():
                if news.have_succeeded:
                    self._hooks.release(have_jobs_ended=True)
            case protocol.Checked():
                self._context.archive.findings = news.findings
            case _:
                super().hear(news)

    def _adopt_plan(self, question: protocol.Planned) -> None:
        plan = self._plan = question.plan
        self._attempts.note_matches(question.matched)
        pending = {node: NodeResult(status="pending") for node in (*plan.parents, *plan.steps)}
        self._record.nodes, self._record.plan, self._record.threads = pending | self._results, plan, question.threads
        self._record.target_digest = question.target_digest
        self._record.publish()
        log_plan(self._log, plan)

    def _note_result(self, news: protocol.NodeFinished) -> None:
        node, result = news.node, self._log.mask(news.result) | {"status": news.result["status"]}
        # Only now, since a secret that was cut in two could no longer be masked.
        for field, most in (("message", _MOST_MESSAGE), ("compiled_sql", _MOST_SQL)):
            if field in result:
                result[field] = result[field][:most]
        if self._interrupted and is_failure(result) and result["status"] != "fail":
            result["status"] = "cancelled"
        self._all_good &= is_good(result)
        if node in self._running:
            self._running.remove(node)
        self._results[node] = result
        # These run in every attempt, so they are no progress.
        if kind_of(node) not in ("operation", "step", "source") and is_good(result) and has_run(result):
            self._attempts.note_built(self._log.mask(node))
        self._record.update(node, result)
        log_node(self._log, node, result)
        self._log.show_running(self._running)

    def _collect_artifacts(self) -> None:
        # Only a worker that got to its verdict has written them whole.
        files = {name: self.worker.take_file(f"target/{name}") for name in (*ARTIFACTS, SOURCES_FILE) if self.verdict}
        self._context.archive.add_artifacts({name: data for name, data in files.items() if data})

    @allowing(Grace.CLEAN_UP)
    def _wind_down(self) -> None:
        """Leave no worker and no warehouse job running."""
        # dbt has seen every job end only if nothing at all went wrong.
        if self.verdict is None or self.verdict.trouble or not self._all_good:
            try:
                self._end_worker()
                # Again, for a job that dbt started while the first ones were being cancelled.
                self._jobs.cancel()
            except Ending as trouble:
                self._log.warning("cancel", f"{trouble} The next run cancels any job that is left.")
                self._hooks.release(have_jobs_ended=False)
                return
        self._jobs.all_ended()
        self._hooks.release(have_jobs_ended=True)

    def _end_worker(self) -> None:
        if self.exit_code is not None:
            return
        self._interrupted = True
        self.worker.interrupt()
        cancelling = Task(self._clock, self._jobs.cancel)
        self._drain(min(_INTERRUPT_SECONDS, self._settings.lock_ttl * _INTERRUPT_SHARE))
        if self.exit_code is None:
            self.worker.kill()
            self._drain(0.5)
        with contextlib.suppress(RunError):
            cancelling.result()

    def _drain(self, seconds: float) -> None:
        """Questions go unanswered now, so that the worker starts nothing new."""
        deadline = self._clock.now() + seconds
        while self.exit_code is None and (left := deadline - self._clock.now()) > 0:
            if (message := self.worker.receive(left)) and not isinstance(message, Question):
                self.hear(message)

    def _judge(self) -> None:
        if self.exit_code == LAPSED_EXIT_CODE:
            raise self._lease.lapsed()
        if self.verdict and self.verdict.serve_first:
            raise ServeFirst(self.verdict.serve_first)
        # dbt runs no hooks for an empty selection.
        plan = self._plan or Plan([])
        sources = [node for node in self._results if kind_of(node) == "source"]
        expected = [*plan.parents, *(plan.hooks if plan.nodes else ()), *sources, *plan.steps]
        results = {node: self._record.nodes.get(node, {"status": "pending"}) for node in expected}
        failed = [display_name(node) for node, result in results.items() if is_failure(result)]
        undone = [display_name(node) for node, result in results.items() if not is_good(result)]
        if failed and self.verdict:
            blocked = f" {count(others, 'other')} did not run." if (others := len(undone) - len(failed)) else ""
            if step := next((node for node in plan.steps if is_failure(results[node])), None):
                why = " ".join(results[step].get("message", "").split()).removesuffix(".")
                raise Failed(f"The step `{display_name(step)}` failed: {why[:_MOST_REASON]}.{blocked}")
            raise Failed(f"{count(len(failed), 'node')} failed: {some(failed)}.{blocked}")
        if trouble := self.trouble:
            raise trouble
        if undone or self._plan is None:
            raise Failed(f"dbt ended without building all of the plan. Not built: {some(undone)}.")
