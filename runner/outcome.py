"""The ways a run can end. Every end but success travels as an exception."""

import signal
from typing import Literal

Outcome = Literal["succeeded", "idle", "busy", "failed", "refused", "error", "timed_out", "held", "stopped"]


class Ending(Exception):
    """An outcome, its exit code, and one message for the person who reads the log."""

    outcome: Outcome
    exit_code: int


class Succeeded(Ending):
    outcome, exit_code = "succeeded", 0


class Idle(Ending):
    outcome, exit_code = "idle", 0


class Busy(Ending):
    outcome, exit_code = "busy", 0


class Failed(Ending):
    outcome, exit_code = "failed", 1


class Refused(Ending):
    outcome, exit_code = "refused", 2


class RunError(Ending):
    outcome, exit_code = "error", 3


class WorkerKilled(RunError):
    """dbt died without a verdict, so the attempt says nothing about the project."""


class TimedOut(Ending):
    outcome, exit_code = "timed_out", 3


class Held(Ending):
    outcome, exit_code = "held", 4


class Stopped(Ending):
    outcome = "stopped"

    def __init__(self, signal_number: int, reason: str | None = None) -> None:
        super().__init__(reason or f"Stopped by {signal.Signals(signal_number).name}.")
        self.exit_code = 128 + signal_number
