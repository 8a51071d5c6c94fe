"""The worker's line to the supervisor, and the watch that ends the worker when that line goes dead."""

import itertools
import os
import queue
import signal
import threading
import time
from collections.abc import Callable
from typing import TypeVar, assert_never

import msgspec

from runner.protocol import (
    LAPSED_EXIT_CODE,
    Answer,
    HardStop,
    Message,
    Order,
    Others,
    Question,
    Renewal,
    ToWorker,
    decode,
    encode,
)

T = TypeVar("T")


class Channel:
    def __init__(self) -> None:
        # Private copies of the pipes, so that nothing which dbt or a model prints or reads can touch them.
        self._in = os.fdopen(os.dup(0), "rb")
        self._out = os.fdopen(os.dup(1), "wb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        if os.name == "posix":
            os.register_at_fork(after_in_child=self._let_go)
        self._hard_stop: HardStop | None = None
        self._orders: queue.Queue[Order] = queue.Queue()
        self._askers: dict[int, queue.Queue[Answer]] = {}
        self.on_others: Callable[[Others], None] = lambda _: None
        # It has been let at the warehouse.
        self.is_building = False
        self._ids = itertools.count(1)
        self._sending = threading.Lock()
        threading.Thread(target=self._listen, daemon=True).start()
        threading.Thread(target=self._watch_lease, daemon=True).start()

    def await_order(self) -> Order:
        return self._orders.get()

    def send(self, message: Message) -> None:
        line = encode(message)
        with self._sending:
            try:
                self._out.write(line)
                self._out.flush()
            except OSError:
                _die()

    def ask(self, question: Question[T]) -> T:
        """Several threads may be waiting for answers at once."""
        numbered = msgspec.structs.replace(question, id=next(self._ids))
        answer = self._askers[numbered.id] = queue.Queue()
        self.send(numbered)
        return question.read(answer.get())

    def check_lease(self) -> None:
        """A supervisor that is paused cannot stop dbt, so the worker keeps the lease's deadline too."""
        if (limit := self._hard_stop) and (time.monotonic() >= limit[0] or time.time() >= limit[1]):
            os._exit(LAPSED_EXIT_CODE)

    def _let_go(self) -> None:
        """A process that a Python model forks must not keep the line open once the worker has ended."""
        for pipe in (self._in, self._out):
            os.dup2(os.open(os.devnull, os.O_RDWR), pipe.fileno())

    def _listen(self) -> None:
        try:
            for line in self._in:
                message: ToWorker = decode(line, ToWorker)
                match message:
                    case Order():
                        self._hard_stop = message.build.hard_stop if message.build else None
                        self._orders.put(message)
                    case Renewal():
                        self._hard_stop = message.hard_stop
                    case Answer():
                        self._askers.pop(message.to).put(message)
                    case Others():
                        self.on_others(message)
                    case _:
                        assert_never(message)
        finally:
            _die()

    def _watch_lease(self) -> None:
        while True:
            time.sleep(0.1)
            self.check_lease()


def _die() -> None:
    """The supervisor is gone. Take along whatever dbt has started."""
    if os.name == "posix":
        os.killpg(os.getpid(), signal.SIGKILL)
    os._exit(1)
