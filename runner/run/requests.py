"""What a run is asked to do, and how much of that is already done. `status` asks the same questions as `build`."""

import contextlib
from dataclasses import dataclass, field, replace
from functools import cached_property

import msgspec

from runner.clock import Task
from runner.execution import Execution
from runner.logs import Log
from runner.migrate.stores import Migration
from runner.outcome import Refused
from runner.project.fingerprint import Code
from runner.records import ANNOUNCED, REBUILT, Tokens, digest, request_token
from runner.run.services import Services
from runner.settings import Settings
from runner.settings.options import RawSettings
from runner.state.attempts import Attempts
from runner.state.completion import Completion, CompletionNote
from runner.state.request import Request, Setup, caller_folder, caller_of, setup_of, trigger_folder
from runner.store import Store
from runner.store.base import Entry, MissingBucket, MissingFolder
from runner.store.documents import TakenOver
from runner.store.location import Location

# A marker lists this many requests of earlier jobs one by one, and one for all the rest.
_MOST_PASSED_ON = 50
_MOST_HEARD = 5000


@dataclass(frozen=True)
class Serving:
    """What one build is for."""

    request: Request
    triggers: list[Entry]
    # Others of the request, which a blind append needs to see in a build of their own.
    set_aside: list[Entry] = field(default_factory=list)
    # It serves such triggers, and a second full refresh would lose the rows of the build before.
    keeps_rows: bool = False
    # The request is complete, and is run again only to check that its tables still stand.
    was_complete: bool = False
    # The addresses of set-aside triggers that are listed all the same, since their feed has no other.
    shown: list[str] = field(default_factory=list)


class Requests:
    def __init__(self, settings: Settings, execution: Execution, services: Services, store: Store, log: Log) -> None:
        self.triggers = services.triggers(settings)
        who = caller_of(settings, execution)
        self.caller = [digest(who)[:16], digest([who, repr(sorted(settings.vars.items()))])[:16]]
        self._settings = settings
        self._execution = execution
        self._services = services
        self._store = store
        self._log = log
        self._folders = trigger_folder(settings.trigger), caller_folder(settings, execution)
        self._by_trigger, self._by_caller = (
            CompletionNote(store, folder, execution.token, log) for folder in self._folders
        )
        self._trigger_id = settings.trigger.id if settings.trigger else None
        self.migration = Migration(
            store, self._folders[0] or self._folders[1], self.triggers, self._origin, self.caller, log
        )
        self._last: Completion | None = None
        self._announcements: dict[str, list[str]] = {}

    @cached_property
    def code(self) -> Code:
        # In the background, so that a stop signal is heard while a large project is read.
        folders = self._settings.project_dir, self._settings.profiles_dir
        return Task(self._services.clock, lambda: self._services.scan(*folders)).result()

    @cached_property
    def setup(self) -> Setup:
        return setup_of(self._settings, self.code)

    @cached_property
    def setup_id(self) -> str:
        return digest([msgspec.to_builtins(self.setup), str(self._trigger_id)])

    def of(self, triggers: list[Entry]) -> Request:
        origin = self._trigger_id if triggers else caller_of(self._settings, self._execution)
        return Request.of(self.setup, digest([origin, [(entry.name, entry.generation) for entry in triggers]]))

    def has_caller_completed(self) -> bool:
        done = self._by_caller.load()
        return bool(done and (done.setup == self.setup_id or not self._settings.trigger))

    def already_served(self, pending: list[Entry]) -> tuple[Completion | None, list[Entry]]:
        """The trigger's last complete build, and the triggers that it served but did not get to delete."""
        self._by_caller.load(will_save=True)
        last = self._last = self._by_trigger.load(will_save=True)
        self._announcements |= last.announcements if last else {}
        served = set(last.triggers if last else ())
        if last and last.heard:
            # A second build for one request would take new rows past its appends, which have served it.
            known = set(last.heard)
            again = {marker for marker, tokens in self.read_markers(pending).items() if known.issuperset(tokens)}
            served.update(entry for entry in pending if self.triggers.token(entry) in again)
        return last, [entry for entry in pending if entry in served]

    def read_markers(self, pending: list[Entry]) -> dict[str, list[str]]:
        self._announcements |= (found := self.triggers.announcements(pending))
        return found

    def awaited(self, unserved: list[Entry]) -> list[Location]:
        """The triggers that must still come before these are built. Those that were set aside had them all."""
        return [] if self._set_aside_among(unserved) else self.triggers.missing(self._of_one_round(unserved))

    def _of_one_round(self, pending: list[Entry]) -> list[Entry]:
        """A job that has rebuilt for a served request has yet to do its part of another job's new one."""
        heard, tokens = set(self._last.heard if self._last else ()), map(self.triggers.token, pending)
        is_new = {
            entry: not all(each in heard or each.startswith(REBUILT) for each in self._announcements[token])
            for entry, token in zip(pending, tokens, strict=True)
            if token in self._announcements
        }
        return [entry for entry in pending if is_new.get(entry, True)] if any(is_new.values()) else pending

    def _set_aside_among(self, pending: list[Entry]) -> list[Entry]:
        names = {entry.name for entry in self._last.set_aside} if self._last else set()
        return [entry for entry in pending if entry.name in names]

    def credit_to_caller(self, done: Completion) -> None:
        # Jobs with different triggers share this note if they have one run key, and either one's will do.
        with contextlib.suppress(TakenOver):
            self._by_caller.save(done)

    def serving(self, pending: list[Entry]) -> Serving:
        last = self._last
        if not pending:
            # An older list of triggers would undo what later ones have built.
            served = last.triggers if last else []
            request = Request.of(self.setup, last.request.trigger) if last and last.request else self.of(served)
            return Serving(request, served, [], bool(last and last.kept_rows), self.has_caller_completed())
        set_aside = self._set_aside_among(pending)
        triggers = set_aside if set_aside and self.triggers.missing(pending) else pending
        return Serving(self.of(triggers), triggers, keeps_rows=bool(set_aside and last and self._was_refresh(last)))

    def _was_refresh(self, last: Completion) -> bool:
        if last.was_refresh is not None or not self._settings.full_refresh:
            return bool(last.was_refresh)
        if RawSettings({}, self._settings.env).get("full_refresh"):
            return True
        raise Refused(
            f"Run {last.run_id} served some of these triggers, and a full refresh would lose their rows. Run the job "
            "once without --full-refresh, so that it serves the rest."
        )

    def setting_aside(self, serving: Serving, first: set[str]) -> Serving:
        """For a build of only the triggers at these addresses. Its list still has something of each feed."""
        now = [entry for entry in serving.triggers if self.triggers.uri(entry) in first]
        later = sorted({*serving.set_aside, *serving.triggers} - set(now))
        lacking = self.triggers.missing(now)
        shown = [self.triggers.uri(entry) for entry in later if not set(lacking) <= set(self.triggers.missing([entry]))]
        return replace(serving, triggers=now, set_aside=later, shown=shown)

    def tokens_by_uri(self, triggers: list[Entry]) -> dict[str, list[str]]:
        """What a blind append knows each trigger by: its upload, or the requests that it announces."""
        own = ((self.triggers.uri(entry), self.triggers.token(entry)) for entry in triggers)
        listed = ((uri, self._announcements.get(token, [token])) for uri, token in own)
        return {uri: [token for token in tokens if not token.startswith(REBUILT)] for uri, tokens in listed}

    def tokens_of(self, triggers: list[Entry]) -> Tokens:
        tokens = [token for each in self.tokens_by_uri(triggers).values() for token in each]
        return {self._origin: tokens} if self._origin and tokens else {}

    def left_alone(self) -> Tokens:
        """Of the pending triggers that an override leaves to its job."""
        trigger = self._settings.recorded_trigger or self._settings.trigger_left_alone
        if not trigger or trigger == self._settings.trigger:
            return {}
        job = Requests(
            replace(self._settings, trigger=trigger), self._execution, self._services, self._store, self._log
        )
        # While the job itself could not start, it appends nothing.
        with contextlib.suppress(Refused, MissingFolder, MissingBucket):
            job.read_markers(pending := job.triggers.pending())
            return job.tokens_of(pending)
        return {}

    def tokens_to_announce(self, triggers: list[Entry]) -> list[str]:
        """They are the same however often a request is announced, all along a chain of jobs."""
        tokens = sorted({token for each in self.tokens_of(triggers).values() for token in each})
        settings = self._settings
        recorded = {name: value for name, value in {**settings.places, **settings.own_variables}.items() if value}
        # Two projects, each with its store, may announce one run key by one marker.
        loads = str(settings.store), [(step.name, step.args) for step in settings.before]
        job = self._origin, self.setup.selection, self.setup.vars, settings.target, recorded, loads
        passed_on = [token for token in tokens if token.startswith(ANNOUNCED)][:_MOST_PASSED_ON]
        others = sorted(set(tokens) - set(passed_on)) if tokens else self.caller
        heard = (token for entry in triggers for token in self._announcements.get(self.triggers.token(entry), ()))
        rebuilds = [token for token in heard if token.startswith(REBUILT)]
        rebuilt = [REBUILT + digest(rebuilds)] if rebuilds else []
        return [*(request_token(job, each) for each in (*passed_on, others) if each), *rebuilt]

    @property
    def _origin(self) -> str | None:
        return digest(self._trigger_id) if self._trigger_id else None

    def attempts_at(self, serving: Serving) -> Attempts:
        folder = self._folders[0] or self._folders[1]
        store = self._store if folder else self._store.nowhere()
        completed = self._last.request if self._last else None
        return Attempts(
            store,
            str(folder),
            serving.request,
            self.setup.id,
            self._execution,
            self._log,
            self.migration.attempts,
            completed,
        )

    def record_success(self, serving: Serving, statuses: dict[str, str]) -> None:
        markers = self._announcements.keys() & set(map(self.triggers.token, serving.triggers))
        heard = [*(self._last.heard if self._last else ())]
        heard += [token for marker in sorted(markers) for token in self._announcements[marker]]
        self._last = Completion(
            self._execution.run_id,
            self.setup_id,
            serving.triggers,
            statuses,
            serving.set_aside,
            serving.request,
            serving.keeps_rows,
            self._settings.full_refresh,
            {marker: self._announcements[marker] for marker in sorted(markers)},
            list(dict.fromkeys(heard))[-_MOST_HEARD:],
            self.tokens_to_announce(serving.triggers) if self._settings.next_triggers and not serving.set_aside else [],
        )
        if not serving.set_aside:
            self.credit_to_caller(self._last)
        self._by_trigger.save(self._last)
