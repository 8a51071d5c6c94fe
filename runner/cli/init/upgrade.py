"""Brings an earlier init's files to this version by a three-way merge, as git would."""

import contextlib
import hashlib
import os
import re
import subprocess
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from runner import __version__
from runner.cli.init import template
from runner.cli.init.repository import git_output
from runner.cli.init.template import BASE, EDITED, IMAGE, RUNNER, TERRAFORM, Files, read
from runner.outcome import Refused

Action = Literal["added", "updated", "merged", "removed", "conflict", "obsolete"]

_THEIRS = f"dbt-runner {__version__}"
_MARKER = re.compile(rb"^<{7} yours$", re.MULTILINE)
_HASHES = "hashes.txt"
# Version 0.2 kept the whole template, and 0.1 nothing, so the package carries its record.
_BASE_0_2 = f"{BASE}.zip"
_BASE_0_1 = f"{BASE}-0.1"
_IN_OWN_FOLDER = re.compile(r"cloudrun(/\w[\w.+-]*)+")


@dataclass(frozen=True)
class Change:
    name: str
    action: Action
    # None leaves the file as it is, unless it is to be removed.
    content: bytes | None = None


def record(root: Path, files: Files) -> None:
    """Keeps the template that this init or upgrade wrote from, for the next upgrade to merge from."""
    (root / BASE).mkdir(parents=True, exist_ok=True)
    # One copy serves both ignore files. Under its own name, a tool would take a copy for the real thing.
    for content, name in {files[name]: name for name in EDITED if name in files}.items():
        (root / BASE / f"{Path(name).name.lstrip('.')}.txt").write_bytes(content)
    lines = (f"{_hash(files[name])} {name}\n" for name in sorted(files))
    (root / BASE / _HASHES).write_bytes("".join(lines).encode())
    (root / _BASE_0_2).unlink(missing_ok=True)


def earlier_template(root: Path, current: Files) -> Files | None:
    """What the last init in this repository wrote from, if there was one. A file that is lost is empty."""
    path = next((path for path in (root / _BASE_0_2, root / BASE) if path.exists()), None)
    if not path and not (root / IMAGE / "steps.py").exists() and not (root / TERRAFORM / "job_settings.tf").exists():
        return None
    path = path or template.template_folder() / _BASE_0_1
    try:
        files = _look_up(path, root, current) if path.is_dir() else _unzip(path)
    except (zipfile.BadZipFile, FileNotFoundError, ValueError):
        files = {}
    # An upgrade deletes files by these names, so none may lead out of init's own folder.
    strays = [name for name in files if name not in EDITED and not _IN_OWN_FOLDER.fullmatch(name)]
    if strays or "Dockerfile" not in files or not all(files[name] for name in files.keys() & EDITED):
        raise Refused(f"{path} is damaged. Restore it from git, and run init again.")
    return files


def _look_up(folder: Path, root: Path, current: Files) -> Files:
    hashes = {name: digest for digest, name in map(str.split, (folder / _HASHES).read_text().splitlines())}
    paths = [*folder.iterdir(), *(root / name for name in hashes)]
    known = {_hash(each): each for each in [*current.values(), *(read(path) for path in paths if path.is_file())]}
    # Git has an edited file's original if that was ever committed.
    known |= {digest: git_output(root, "cat-file", "blob", digest) for digest in set(hashes.values()) - known.keys()}
    return {name: known[digest] for name, digest in hashes.items()}


def _hash(content: bytes) -> str:
    """The name that git gives this content."""
    return hashlib.sha1(b"blob %d\0" % len(content) + content, usedforsecurity=False).hexdigest()


def _unzip(path: Path) -> Files:
    with zipfile.ZipFile(path) as archive:
        return {re.sub("^runner/", f"{RUNNER}/", name): archive.read(name) for name in archive.namelist()}


def changes(root: Path, base: Files, new: Files, fresh: Files) -> list[Change]:
    """`fresh` is `new` as a first init would write it here."""
    has_terraform = (root / TERRAFORM).is_dir()
    found = []
    for name in sorted(base.keys() | new.keys()):
        if (root / name).exists():
            found.append(_change(name, read(root / name), base.get(name), new.get(name)))
        elif name in new:
            # The user may do without parts of the deployment, but the image needs all of its files.
            is_removed_check = name in (template.WORKFLOW, template.CLOUD_BUILD_CHECK) and name in base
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
            os.removedirs(path.parent)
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
    merged = merge(yours, base or b"", new)
    return None if merged == yours else Change(name, "conflict" if _MARKER.search(merged) else "merged", merged)


def merge(yours: bytes, base: bytes, new: bytes) -> bytes:
    with tempfile.TemporaryDirectory() as scratch:
        for name, content in {"yours": yours, "base": base, "new": new}.items():
            Path(scratch, name).write_bytes(content)
        command = ["git", "merge-file", "--stdout", "-L", "yours", "-L", "base", "-L", _THEIRS, "yours", "base", "new"]
        done = subprocess.run(command, cwd=scratch, capture_output=True)
    # Otherwise the code is the number of conflicts.
    if not 0 <= done.returncode < 128:
        raise Refused(f"git could not merge, so nothing was changed: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout
