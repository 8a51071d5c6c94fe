"""The stages of a run, in the order in which `job.py` takes them."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from runner.clock import Grace, allowing
from runner.outcome import Busy, Ending, Held, Idle, Succeeded, TimedOut
from runner.phrases import count, duration, some
from runner.project.plan import has_run, is_inlined, kind_of
from runner.records import REBUILT, digest
from runner.reporting.node_log import success_message
from runner.run.attempt import Attempt, Context, ServeFirst
from runner.run.requests import Serving
from runner.run.worker_process import Worker
from runner.settings import Settings
from runner.state.attempts import Attempts
from runner.store.base import Entry

# A log record holds about 100 KB. The run's copy of its triggers has them all.
_MOST_LOGGED = 1000
_LONGEST_POLL_SECONDS = 10
_WRITERS = ("model", "seed", "snapshot", "function")


class Run(Context):
    def __post_init__(self) -> None:
        super().__post_init__()
        self._early_worker: Worker | None = None
        # A run may come back to wait for triggers, and all of those waits share the one limit.
        self._deadline = self.store.clock.now() + self.settings.wait
        self._has_triggers = False
        self._consumed = 0
        # What a full refresh goes back to, if another run serves the trigger first.
        self._as_override: Settings | None = None

    def leave_to_first_task(self) -> None:
        if self.record.execution.task_index > 0:
            raise Busy("Task 0 of this execution does the build; dbt-runner needs only one task.")

    def wait_for_triggers(self) -> list[Entry]:
        if as_job := self.settings.with_trigger:
            triggers = self.services.triggers(as_job)
            if not triggers.missing(found := triggers.pending()):
                self._as_override = replace(self.settings, with_trigger=None)
                self._go_on_with(as_job)
                return found
        if left_alone := self.settings.trigger_left_alone:
            self.log.warning(
                "trigger",
                f"{self.settings.override}, so it builds at once and leaves {left_alone} alone. "
                "If the job has changed for good, record that in DBT_RUNNER_DEPLOYED.",
            )
        if not self.requests.has_caller_completed():
            return self._await_arrival()
        # A caller whose request is complete needs no trigger: its tables are checked again.
        return self._if_all_there(self._triggers.pending())

    def _await_arrival(self) -> list[Entry]:
        """Give the pending triggers, once they are a reason to take the lock."""
        clock, seconds, interval = self.store.clock, self.settings.wait, 0.5
        found = self._triggers.pending()
        missing = self._missing(found)
        while missing:
            rest = " The job builds when all of its triggers are there." if found else ""
            if not seconds:
                raise Idle(f"No trigger at {missing}.{rest}")
            if clock.now() >= self._deadline:
                raise TimedOut(f"No trigger came to {missing} in {duration(seconds)} (DBT_RUNNER_WAIT).{rest}")
            clock.idle(min(interval, self._deadline - clock.now()))
            interval = min(interval * 1.5, _LONGEST_POLL_SECONDS)
            if (now := self._triggers.pending()) != found:
                found, missing = now, self._missing(now)
        return found

    def _missing(self, found: list[Entry]) -> str:
        # Some without the others may be what a killed run left: served already, or set aside.
        if found and self._triggers.missing(found) and self.requests.already_served(found)[1]:
            return ""
        return " or ".join(map(str, self.requests.awaited(found)))

    def _if_all_there(self, unserved: list[Entry]) -> list[Entry]:
        return [] if self.requests.awaited(unserved) else unserved

    def take_lock(self, seen: list[Entry]) -> None:
        requests = self.requests
        # Importing dbt takes over a second, which a worker can spend while the supervisor takes the lock.
        self._early_worker = self.services.launch(self.settings)
        self.record.fingerprint, self.record.target = requests.code.fingerprint, self.settings.target
        self.record.defers = self.settings.defers
        # Leaving the work to another run is safe only if a trigger stays behind when that run fails.
        queue = digest([requests.setup_id, self.settings.run_key]) if seen else None
        wanted, wanted_now = self._work_id(seen), lambda: self._work_id(self._triggers.pending())
        self.lock.acquire(queue, wanted, wanted_now, on_wait=self.dismiss_worker)
        self.record.publish()

    def dismiss_worker(self) -> None:
        if worker := self._early_worker:
            self._early_worker = None
            worker.close()

    def _work_id(self, triggers: list[Entry]) -> str:
        return digest([self.requests.of(triggers).id, self.requests.setup_id])

    def list_unserved_triggers(self) -> list[Entry] | None:
        """It first finishes what a complete build left: its next markers, and the deletion of its triggers.

        When only some of the job's triggers remain, it gives up the lock and gives None.
        """
        pending = self._triggers.pending()
        done, leftovers = self.requests.already_served(pending)
        unserved = sorted(set(pending).difference(leftovers))
        if done and leftovers:
            self.log.info("trigger", f"Deleting {count(len(leftovers), 'trigger')} that run {done.run_id} served.")
            is_ours = done.setup == self.requests.setup_id and not unserved
            if is_ours:
                self.requests.credit_to_caller(done)
            if done.announces and done.request:
                attempts = self.requests.attempts_at(Serving(done.request, []))
                with contextlib.closing(attempts.publisher):
                    self._announce(done.announces, attempts, has_news=False)
            self._triggers.consume(leftovers)
            if is_ours:
                self.record.nodes = done.reused_nodes
                raise Succeeded(f"Run {done.run_id} has already completed this request, so nothing was built again.")
        ready = self._if_all_there(unserved)
        if self.settings.trigger and not (ready or (done and self.requests.has_caller_completed())):
            if not self._as_override and (not unserved or self.requests.has_caller_completed()):
                raise Idle(f"No trigger is left at {self.settings.trigger}: another run served it.")
            self.dismiss_worker()
            self._release_lock()
            if self._as_override:
                self._go_on_with(self._as_override)
            return None
        self.lock.lease.note_later(serving=self._work_id(ready))
        return ready

    def serving(self, pending: list[Entry]) -> Serving:
        self.requests.read_markers(pending)
        self._has_triggers = bool(pending)
        return self.requests.serving(pending)

    @contextlib.contextmanager
    def counting_attempt(self, serving: Serving) -> Iterator[Attempts]:
        """Count an attempt, unless the request is held, and save how it ended."""
        self.services.clock.check_stop()
        attempts = self.requests.attempts_at(serving)
        self.record.request = self._work_id(serving.triggers)
        self.record.meter.add_earlier_attempts(attempts.state.bytes_billed, attempts.state.bytes_billed_is_bound)
        self.record.meter.check_budget(self.settings.max_bytes_billed)
        if self.force:
            attempts.forgive()
        if self._has_triggers and attempts.are_used_up(self.settings.max_attempts):
            raise Held(attempts.held_message)
        try:
            self.record.enter_in_history()
            attempts.begin()
            yield attempts
        except Ending as ending:
            try:
                with allowing(Grace.CLEAN_UP):
                    attempts.end(ending)
            except Ending as trouble:
                self.log.warning("resume", f"How this attempt ended may not be saved. {trouble}")
            raise
        finally:
            attempts.publisher.close()

    def build(self, serving: Serving, attempts: Attempts) -> Serving:
        """Give what it has served, which is all unless a blind append needs some of the triggers set aside."""
        settings, requests, uris = self.settings, self.requests, self._triggers.uris(serving.triggers)
        if self._has_triggers:
            message = f"Serving {count(len(uris), 'trigger')}: {some(uris, 3)}"
            self.log.info("trigger", message, triggers=uris[:_MOST_LOGGED], request=serving.request.id)
            contents = self._triggers.contents(serving.triggers)
            self.archive.keep_triggers(requests.of(serving.triggers).id, contents, self._triggers.uri)
        if serving.keeps_rows and settings.full_refresh:
            self.log.warning("trigger", "This build leaves out the full refresh, which the one before it has done.")
            settings = replace(settings, full_refresh=False)
            self.dismiss_worker()
        worker, self._early_worker = self._early_worker or self.services.launch(settings), None
        try:
            Attempt(self, settings, worker, serving, attempts).run()
        except ServeFirst as first:
            self.log.info("trigger", "A model has already appended for some of them, so those are finished first.")
            return self.build(requests.setting_aside(serving, first.uris), attempts)
        # Those that now lack a feed wait for it, like any that come during a build.
        missing, later = self._triggers.missing, serving.set_aside
        return replace(serving, set_aside=[]) if missing(later) and not missing(serving.triggers + later) else serving

    @allowing(Grace.CLEAN_UP)
    def write_next_triggers(self, served: Serving, attempts: Attempts) -> None:
        """Each makes the next job build again, so none is written idly."""
        settings, record = self.settings, self.record
        if served.set_aside or not (markers := settings.next_triggers or settings.next_left_alone):
            return
        if settings.next_left_alone or (record.plan and record.plan.is_sampled):
            why = settings.override if settings.next_left_alone else "This run built no real data"
            self.log.warning("trigger", f"{why}, so it does not write {some([str(each) for each in markers])}.")
            return
        writers = {node: result for node, result in record.nodes.items() if kind_of(node) in _WRITERS}
        has_news = any(map(has_run, writers.values()))
        # The next job must build again whenever these tables have been, though its appends have nothing to add.
        reused = {result["reused_from"] for result in writers.values() if "reused_from" in result}
        builds = sorted(reused | {record.execution.run_id} if has_news else reused)
        is_again = has_news and (served.was_complete or not settings.store)
        rebuilt = [REBUILT + digest([builds, is_again and record.execution.token])]
        rebuilt = rebuilt if served.was_complete or not served.triggers else []
        self._announce([*self.requests.tokens_to_announce(served.triggers), *rebuilt], attempts, has_news)

    def _announce(self, tokens: list[str], attempts: Attempts, has_news: bool) -> None:
        try:
            for marker in self.settings.next_triggers:
                name = self.log.mask.seal(str(marker))
                if has_news or not attempts.was_announced(name):
                    self.services.next_trigger(marker).write(
                        [token[0] + digest([name, token])[:15] for token in tokens]
                    )
                    self.log.info("trigger", f"Wrote {marker} for the next job.", next_trigger=str(marker))
                else:
                    self.log.info("trigger", f"This request has already written {marker}, and has built nothing since.")
                attempts.note_announced(name)
        finally:
            attempts.publisher.flush()

    @allowing(Grace.CLEAN_UP)
    def record_success(self, served: Serving) -> None:
        if not served.was_complete:
            statuses = {node: result["status"] for node, result in self.record.nodes.items() if not is_inlined(result)}
            self.requests.record_success(served, self.log.mask.keys(statuses))

    @allowing(Grace.CLEAN_UP)
    def consume(self, served: Serving) -> None:
        if self._has_triggers:
            self._triggers.consume(served.triggers)
            self._consumed += len(served.triggers)

    def release(self) -> None:
        """The records go first, since the next run reads them as soon as the claims are gone."""
        try:
            self.ledger.settle()
        except Ending as trouble:
            self.log.warning(
                "clean_up", f"Some tables may be built again, since their records were not saved. {trouble}"
            )
        finally:
            self.ledger.close()
            self._release_lock()
            self.hooks.finish()

    def _release_lock(self) -> None:
        if not self.lock.lease.holder.jobs:
            self.lock.lease.note_later(turn=None, claims=None)
        self.lock.lease.release()

    def success(self) -> Ending:
        return Succeeded(success_message(self.record.summary(), self._consumed))
