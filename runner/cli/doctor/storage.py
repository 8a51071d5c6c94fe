"""Access to the trigger, the store and the files behind an external table."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runner.cli.doctor import Finding, binding, member_of, problem
from runner.outcome import RunError
from runner.store.base import MissingBucket
from runner.store.gcs import CloudStorage
from runner.store.location import Location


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


_GCLOUD = ("gcloud", "storage", "buckets")
