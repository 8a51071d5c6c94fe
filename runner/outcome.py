"""The ways a run can end. Every end but success travels as an exception."""

import signal
from enum import StrEnum


class Outcome(StrEnum):
    SUCCEEDED = "succeeded"
    IDLE = "idle"
    BUSY = "busy"
    FAILED = "failed"
    REFUSED = "refused"
    ERROR = "error"
    TIMED_OUT = "timed_out"
    HELD = "held"
    STOPPED = "stopped"


class Ending(Exception):
    """An outcome, its exit code, and one message for the person who reads the log."""

    outcome: Outcome
    exit_code: int


class Succeeded(Ending):
    outcome, exit_code = Outcome.SUCCEEDED, 0


class Idle(Ending):
    outcome, exit_code = Outcome.IDLE, 0


class Busy(Ending):
    outcome, exit_code = Outcome.BUSY, 0


class Failed(Ending):
    outcome, exit_code = Outcome.FAILED, 1


class Refused(Ending):
    outcome, exit_code = Outcome.REFUSED, 2


class RunError(Ending):
    outcome, exit_code = Outcome.ERROR, 3


class WorkerKilled(RunError):
    """dbt died without a verdict, so the attempt says nothing about the project."""


class TimedOut(Ending):
    outcome, exit_code = Outcome.TIMED_OUT, 3


class Held(Ending):
    outcome, exit_code = Outcome.HELD, 4


class Stopped(Ending):
    outcome = Outcome.STOPPED

    def __init__(self, signal_number: int, reason: str | None = None) -> None:
        super().__init__(reason or f"Stopped by {signal.Signals(signal_number).name}.")
        self.exit_code = 128 + signal_number
