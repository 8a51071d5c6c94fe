"""Checks that a job could run, without running it."""

import shlex
from dataclasses import dataclass
from typing import Any

from runner.google import identity


@dataclass(frozen=True)
class Finding:
    check: str
    message: str
    is_problem: bool = False
    # A command, where one can mend it. Otherwise the message says what to do.
    fix: str | None = None


def problem(check: str, message: str, *command: str) -> Finding:
    return Finding(check, message, is_problem=True, fix=shlex.join(command) or None)


def binding(member: str, role: str) -> tuple[str, ...]:
    """The flags of `add-iam-policy-binding`. Once a policy has any condition, gcloud wants to be told of none."""
    return f"--member={member}", f"--role={role}", "--condition=None"


def member_of(credentials: Any) -> str:
    """The identity as IAM names it, or a placeholder for the reader to fill in."""
    if not (email := identity.email_of(credentials)):
        return "user:YOUR_EMAIL"
    return f"{'serviceAccount' if email.endswith('.gserviceaccount.com') else 'user'}:{email}"
