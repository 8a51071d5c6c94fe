"""The attempts at a request: how many have failed, what they billed, and what they have taught a retry."""

import copy
from collections.abc import Callable
from typing import ClassVar

import msgspec
from msgspec.structs import asdict

from runner.execution import Execution
from runner.logs import Log
from runner.outcome import Ending, Refused, Stopped, TimedOut, WorkerKilled
from runner.phrases import count, timestamp
from runner.records import digest
from runner.state.request import AttemptResult, Request, differences
from runner.store import Store
from runner.store.documents import OwnedDocument, load
from runner.store.publisher import Publisher

LIFETIME = 24 * 3600


class State(msgspec.Struct):
    FORMAT: ClassVar[int] = 2

    request: Request
    # A digest of the code and settings of the latest attempt.
    setup: str
    started_at: float
    # How many have begun, counting each try of a Cloud Run task.
    begun: int = 0
    # By run id.
    attempts: dict[str, AttemptResult] = {}
    ever_built: list[str] = []
    # For each source upstream of a failure: the attempt in which that happened.
    suspects: dict[str, int] = {}
    # What each `state:` or `source_status:` term has matched. Building a node stops it from matching.
    matched: dict[str, list[str]] = {}
    last_failure: str | None = None
    bytes_billed: int = 0
    # For each of the next triggers: the latest attempt whose work that marker has announced.
    announced: dict[str, int] = {}
    bytes_billed_is_bound: bool = False

    @property
    def counted(self) -> list[str]:
        """A killed run cannot hand its attempt back, so one counts until it is seen to advance."""
        return [run for run, marks in self.attempts.items() if marks.failed or not marks.advanced]


class Attempts:
    """It takes up what is stored, if that is this request's. Nothing is written until `begin`."""

    def __init__(
        self,
        store: Store,
        folder: str,
        request: Request,
        setup: str,
        execution: Execution,
        log: Log,
        migrated: Callable[[], State | None],
        completed: Request | None,
    ) -> None:
        self.state = State(request, setup, store.clock.wall())
        # None for a retry.
        self.why_afresh: str | None = "this is the request's first attempt"
        self._execution = execution
        self._log = log
        self._ever_built: set[str] = set()
        self._earlier_marks: AttemptResult | None = None
        name = f"{folder}/attempts.json"
        found = load(store, name, State)
        if found.damaged:
            self.why_afresh = "the record of its attempts is damaged"
            log.warning("resume", f"{store.uri(name)} is damaged, so this request starts afresh.")
        elif stored := found.body or migrated():
            is_same_job = (stored.request.selection, stored.request.vars) == (request.selection, request.vars)
            if is_same_job and stored.request not in (completed, request):
                # This serves the triggers that it left, even as a new request, so the plan must not be smaller.
                self.state.matched = stored.matched
            self._take_up(stored)
        self._begun_before = self.state.begun
        self.publisher = Publisher(OwnedDocument(store, name, execution.token, found.generation), self._snapshot)

    def _take_up(self, stored: State) -> None:
        if changed := differences(asdict(stored.request), asdict(self.state.request)):
            self.why_afresh = f"{changed} changed since the last attempt"
        elif self.state.started_at - stored.started_at >= LIFETIME:
            self.why_afresh = "the first attempt was over 24 hours ago"
        else:
            if stored.setup != self.state.setup:
                # Other code or settings may succeed, and may be cheaper.
                stored.setup, stored.attempts, stored.bytes_billed = self.state.setup, {}, 0
            self.state, self.why_afresh = stored, None

    def _snapshot(self) -> State:
        # Copies, since the build goes on while this is being written.
        return State(**{name: copy.copy(part) for name, part in asdict(self.state).items()})

    @property
    def request_id(self) -> str:
        """By which the ledger knows the request. One that starts afresh gets another."""
        return digest([self.state.request.id, self.state.started_at])

    def are_used_up(self, most: int) -> bool:
        counted = self.state.counted
        return len(counted) >= most and self._execution.run_id not in counted

    @property
    def held_message(self) -> str:
        attempts, last = count(len(self.state.counted), "failed attempt"), self.state.last_failure
        held = f"Held after {attempts} (DBT_RUNNER_MAX_ATTEMPTS). The last: {last or 'it was killed.'}"
        return f"{held} {self.ways_out_of_hold}"

    @property
    def ways_out_of_hold(self) -> str:
        return (
            "To try again, upload the trigger anew, change the code or settings, run `dbt-runner build --force`, "
            f"or wait until {timestamp(self.state.started_at + LIFETIME)}."
        )

    def forgive(self) -> None:
        self.state.attempts = {}

    def begin(self) -> None:
        """Count the attempt before dbt starts."""
        self._earlier_marks = self.state.attempts.get(self._execution.run_id)
        self._mark(advanced=False)
        self._ever_built = set(self.state.ever_built)
        self.state.begun += 1
        self.publisher.flush()
        if self.why_afresh:
            self._log.info("resume", f"Starting afresh: {self.why_afresh}.")
        else:
            self._log.info("resume", "Carrying on: what this request has built is reused if it still stands.")

    @property
    def matched(self) -> dict[str, list[str]]:
        return {term: list(map(self._log.mask.unseal, nodes)) for term, nodes in self.state.matched.items()}

    def note_matches(self, matched: dict[str, list[str]]) -> None:
        if matched != self.matched:
            self.state.matched = {term: list(map(self._log.mask.seal, nodes)) for term, nodes in matched.items()}
            self.publisher.flush()

    def note_built(self, node: str) -> None:
        if node not in self._ever_built:
            self._ever_built.add(node)
            self.state.ever_built.append(node)
            self._mark(advanced=True)
            self.publisher.changed()

    def note_suspects(self, keys: list[str]) -> None:
        self.state.suspects = self.state.suspects | dict.fromkeys(keys, self.state.begun)
        self.publisher.changed()

    def note_bytes(self, billed: int, is_bound: bool) -> None:
        # Whenever the count starts again, so does the mark.
        was_bound = self.state.bytes_billed_is_bound and self.state.bytes_billed > 0
        self.state.bytes_billed_is_bound = was_bound or is_bound
        self.state.bytes_billed += billed
        self.publisher.changed()

    def was_announced(self, marker: str) -> bool:
        """By the latest attempt before this run. One that came after the marker may have built something unrecorded."""
        return self.state.announced.get(marker) == self._begun_before

    def note_announced(self, marker: str) -> None:
        self.state.announced = self.state.announced | {marker: self.state.begun}

    def end(self, ending: Ending) -> None:
        """Save an attempt that did not succeed."""
        if isinstance(ending, Refused | TimedOut) and self._earlier_marks is None:
            # Neither says that the build is broken, and their messages say more than `held` would.
            del self.state.attempts[self._execution.run_id]
        elif not isinstance(ending, Stopped | WorkerKilled):
            self._mark(failed=True)
        self.state.last_failure = self._log.mask(str(ending))
        self.publisher.flush()

    def _mark(self, **marks: bool) -> None:
        run = self._execution.run_id
        self.state.attempts[run] = msgspec.structs.replace(self.state.attempts.get(run, AttemptResult()), **marks)
