"""Of the checks of one pull request, only the newest goes on."""

import contextlib
import signal

import msgspec

from runner.clock import Task
from runner.execution import Execution
from runner.outcome import Ending
from runner.store import Store
from runner.store.base import Conflict
from runner.store.documents import load, save

_NEWEST = "newest.json"
_POLL_SECONDS = 2


class Newest(msgspec.Struct, frozen=True):
    run_id: str
    token: str


class Push:
    def __init__(self, store: Store, execution: Execution) -> None:
        self.is_superseded = False
        self._store = store
        self._own = Newest(execution.run_id, execution.token)

    def supersede_others(self) -> None:
        """From now on, a later check stops this one as a signal would."""
        # A check that gets in between began no earlier than this one.
        with contextlib.suppress(Conflict):
            save(self._store, _NEWEST, self._own, load(self._store, _NEWEST, Newest).generation)
        Task(self._store.clock, self._watch)

    def _watch(self) -> None:
        while not self.is_superseded:
            self._store.clock.idle(_POLL_SECONDS)
            self.look()

    def look(self) -> None:
        try:
            newest = load(self._store, _NEWEST, Newest).body
        except Ending:
            # The run's own calls report a fault of storage.
            return
        if newest and newest != self._own:
            self.is_superseded = True
            self._store.clock.request_stop(signal.SIGTERM, f"Superseded by run {newest.run_id} of this pull request.")
