"""Checks that a job could run, without running it: what a check finds, and those of buckets and folders."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.google import identity
from runner.outcome import RunError
from runner.store.base import MissingBucket
from runner.store.gcs import CloudStorage
from runner.store.location import Location

_GCLOUD = ("gcloud", "storage", "buckets")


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


def check_bucket(check: str, bucket: str, verbs: Sequence[str], credentials: Any) -> Finding:
    wanted = [f"storage.objects.{verb}" for verb in verbs]
    try:
        held = CloudStorage(Location(bucket, ""), credentials).held_permissions(wanted)
    except MissingBucket:
        return problem(check, f"The bucket {bucket} does not exist.", *_GCLOUD, "create", f"gs://{bucket}")
    except RunError as error:
        return problem(check, str(error))
    if not (missing := [name for name in wanted if name not in held]):
        return Finding(check, f"Can {', '.join(verbs)} in gs://{bucket}.")
    role = "roles/storage.objectUser" if "delete" in verbs else "roles/storage.objectViewer"
    grant = ("add-iam-policy-binding", f"gs://{bucket}", *binding(member_of(credentials), role))
    return problem(check, f"Missing {', '.join(missing)} on gs://{bucket}.", *_GCLOUD, *grant)


def check_folder(check: str, folder: Path, must_exist: bool) -> Finding:
    if must_exist and not folder.is_dir():
        return problem(check, f"The folder {folder} does not exist.", "mkdir", "-p", str(folder))
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if not os.access(nearest, os.R_OK | os.W_OK | os.X_OK):
        return problem(check, f"Cannot read and write in {nearest}.", "chmod", "u+rwx", str(nearest))
    return Finding(check, f"Can read and write in {folder}.")
