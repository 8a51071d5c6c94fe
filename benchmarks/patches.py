"""Copies of the runner that each lack one speed patch."""

import compileall
import shutil
from pathlib import Path

from benchmarks.measure import ROOT

# For each patch: a file in runner/worker, a text in it, and what stands there without the patch.
REMOVALS = {
    "lean serialisers": ("main.py", "lean_serialisers()", "pass"),
    "manifest writer": (
        "engine/dbt_core/engine.py",
        'write_manifest(task.manifest, folder / "manifest.json")',
        'task.manifest.write(str(folder / "manifest.json"))',
    ),
    "test selection": ("engine/dbt_core/project.py", "select_tests_quickly(self._selector)", "pass"),
}


def runner_without(patch: str | None, parent: Path) -> Path:
    """A folder for PYTHONPATH. With None the copy is whole."""
    folder = parent / f"without {patch}"
    shutil.copytree(ROOT / "runner", folder / "runner", ignore=shutil.ignore_patterns("__pycache__"))
    if patch:
        name, text, replacement = REMOVALS[patch]
        path = folder / "runner/worker" / name
        source = path.read_text()
        assert source.count(text) == 1, f"{name} no longer has {text!r} once. Update REMOVALS."
        path.write_text(source.replace(text, replacement))
    compileall.compile_dir(folder, quiet=1)
    return folder
