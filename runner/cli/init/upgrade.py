"""Brings an earlier init's files to this version by a three-way merge, as git would."""

import contextlib
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from runner import __version__
from runner.cli.init.layout import CLOUD_BUILD_CHECK, TERRAFORM, WORKFLOW
from runner.cli.init.template import Files, read
from runner.outcome import Refused

Action = Literal["added", "updated", "merged", "removed", "conflict", "obsolete"]

_THEIRS = f"dbt-runner {__version__}"
_MARKER = re.compile(rb"^<{7} yours$", re.MULTILINE)


@dataclass(frozen=True)
class Change:
    name: str
    action: Action
    # None leaves the file as it is, unless it is to be removed.
    content: bytes | None = None


def changes(root: Path, base: Files, new: Files, fresh: Files) -> list[Change]:
    """`fresh` is `new` as a first init would write it here."""
    has_terraform = (root / TERRAFORM).is_dir()
    found = []
    for name in sorted(base.keys() | new.keys()):
        if (root / name).exists():
            found.append(_change(name, read(root / name), base.get(name), new.get(name)))
        elif name in new:
            # The user may do without parts of the deployment, but the image needs all of its files.
            is_removed_check = name in (WORKFLOW, CLOUD_BUILD_CHECK) and name in base
            is_optional = name.startswith(f"{TERRAFORM}/") or name == "cloudrun/job.yaml" or is_removed_check
            is_news = has_terraform and name.startswith(TERRAFORM) and base.get(name) != new[name]
            if is_news or not is_optional:
                found.append(Change(name, "added", fresh[name]))
    return [change for change in found if change]


def apply(root: Path, change: Change) -> None:
    path = root / change.name
    if change.action == "removed":
        path.unlink()
        # It stops at the first folder that is not empty.
        with contextlib.suppress(OSError):
            for folder in path.parents:
                folder.rmdir()
    elif change.content is not None:
        has_windows_line_ends = path.exists() and read(path) != path.read_bytes()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(change.content.replace(b"\n", b"\r\n") if has_windows_line_ends else change.content)


def _change(name: str, yours: bytes, base: bytes | None, new: bytes | None) -> Change | None:
    if name.endswith(".whl"):
        # Nobody edits it, and it cannot be merged.
        return None if yours == new else Change(name, "updated" if new else "removed", new)
    if new is None:
        return Change(name, "removed" if yours == base else "obsolete")
    if _MARKER.search(yours):
        if base != new:
            raise Refused(f"{name} still has the conflict marks of an earlier upgrade. Resolve them first.")
        return Change(name, "conflict")
    if new in (yours, base):
        return None
    if yours == base:
        return Change(name, "updated", new)
    merged = _merge(yours, base or b"", new)
    return None if merged == yours else Change(name, "conflict" if _MARKER.search(merged) else "merged", merged)


def _merge(yours: bytes, base: bytes, new: bytes) -> bytes:
    with tempfile.TemporaryDirectory() as scratch:
        for name, content in {"yours": yours, "base": base, "new": new}.items():
            Path(scratch, name).write_bytes(content)
        command = ["git", "merge-file", "--stdout", "-L", "yours", "-L", "base", "-L", _THEIRS, "yours", "base", "new"]
        done = subprocess.run(command, cwd=scratch, capture_output=True)
    # Otherwise the code is the number of conflicts.
    if not 0 <= done.returncode < 128:
        raise Refused(f"git could not merge, so nothing was changed: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout
