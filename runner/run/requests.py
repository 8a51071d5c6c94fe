"""What a run is asked to do, and how much of that is already done. `status` asks the same questions as `build`."""

from dataclasses import dataclass
from functools import cached_property

import msgspec

from runner.clock import Task
from runner.execution import Execution
from runner.fingerprint import Code
from runner.location import Location
from runner.logs import Log
from runner.records import CALLERS, Tokens, digest
from runner.run.services import Services
from runner.settings import Settings
from runner.state import format1
from runner.state.attempts import Attempts
from runner.state.completion import Completion, CompletionNote
from runner.state.request import Request, Setup, caller_folder, caller_of, setup_of, trigger_folder, trigger_token
from runner.store import Store
from runner.store.base import Entry


@dataclass(frozen=True)
class Part:
    """One build's share of the pending triggers. Only a backlog has more than one."""

    request: Request
    # Those that go in DBT_RUN_TRIGGERS, and the request's others.
    listed: list[Entry]
    rest: list[Entry]
    follows_another: bool = False
    # The request is complete, and is run again only to check that its tables still stand.
    was_complete: bool = False

    @property
    def triggers(self) -> list[Entry]:
        return [*self.listed, *self.rest]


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
        self._by_trigger, self._by_caller = (CompletionNote(store, folder, log) for folder in self._folders)
        self._trigger_id = settings.trigger.id if settings.trigger else None
        self._last: Completion | None = None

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
        self._last = self._by_trigger.load()
        served = set(self._last.triggers if self._last else ())
        return self._last, [entry for entry in pending if entry in served]

    def awaited(self, unserved: list[Entry]) -> list[Location]:
        """The triggers that must still come before these are built. A backlog that was begun had them all."""
        begun = {entry.name for entry in self._last.backlog} if self._last else set()
        return [] if any(entry.name in begun for entry in unserved) else self.triggers.missing(unserved)

    def credit_to_caller(self, done: Completion) -> None:
        self._by_caller.save(done)

    def next_part(self, pending: list[Entry]) -> Part:
        """A backlog that was begun is finished before anything newer is served."""
        last = self._last
        if not pending:
            # An older list of triggers would undo what later ones have built.
            served = last.triggers if last else []
            request = self._carried_on(last) if last and last.request else self.of(served)
            listed, follows_another = self.triggers.first_part(served), bool(last and last.followed_another)
            return Part(request, listed, served[len(listed) :], follows_another, self.has_caller_completed())
        backlog = set(last.backlog if last else ())
        rest = [entry for entry in pending if entry in backlog]
        listed = self.triggers.first_part(rest or pending)
        request = self._carried_on(last) if rest and last else self.of(pending)
        return Part(request, listed, (rest or pending)[len(listed) :], follows_another=bool(rest))

    def _carried_on(self, last: Completion) -> Request:
        assert last.request
        return Request.of(self.setup, last.request.trigger)

    def tokens_of(self, triggers: list[Entry]) -> Tokens:
        tokens = [
            trigger_token(uri, each.generation)
            for uri, each in zip(self.triggers.uris(triggers), triggers, strict=True)
        ]
        return {self._origin: tokens} if self._origin and tokens else {}

    @property
    def _origin(self) -> str | None:
        return digest(self._trigger_id) if self._trigger_id else None

    def attempts_at(self, part: Part) -> Attempts:
        folder = self._folders[0] or self._folders[1]
        store = self._store if folder else self._store.nowhere()
        return Attempts(store, str(folder), part.request, self.setup.id, self._execution, self._log)

    def appended_in_format1(self) -> dict[str, Tokens]:
        if not (folder := self._folders[0] or self._folders[1]):
            return {}
        done = self._last if self._origin else self._by_caller.load()
        tokens = self.tokens_of(done.triggers) if done and self._origin else {CALLERS: self.caller}
        return format1.completed(done, tokens) | format1.appended(self._store, folder, self._origin, self.caller)

    def record_success(self, part: Part, statuses: dict[str, str], is_last: bool) -> None:
        run = self._execution.run_id
        self._last = Completion(
            run, self.setup_id, part.listed, statuses, part.rest, part.request, part.follows_another
        )
        if is_last:
            self._by_caller.save(self._last)
        self._by_trigger.save(self._last)
