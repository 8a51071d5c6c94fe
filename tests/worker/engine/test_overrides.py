"""An override of a name that dbt has dropped would never be called, so every override is guarded."""

import ast
import importlib
from pathlib import Path

import pytest

from runner.worker.engine import dbt_core
from runner.worker.engine.dbt_core.patches import MissingName, overriding

FILES = sorted(Path(dbt_core.__file__).parent.glob("[!_]*.py"))
_NOT_PATCHED = ("builtins", "typing", "collections", "abc", "enum", "runner")


def is_dunder(name):
    return name.startswith("__") and name.endswith("__")


def names_in(body):
    for statement in body:
        if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef):
            yield statement.name
        elif isinstance(statement, ast.Assign):
            yield from map(ast.unparse, statement.targets)
        elif isinstance(statement, ast.AnnAssign) and statement.value:
            yield ast.unparse(statement.target)


def unguarded(source, namespace):
    """Read from the source, since most of the subclasses are made inside functions."""
    for kind in (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.ClassDef)):
        bases = []
        for base in kind.bases:
            try:
                found = eval(ast.unparse(base), dict(namespace))
            except NameError:
                # It is known only when the function runs.
                bases.append(None)
            else:
                classes = getattr(found, "__origin__", found)
                lineage = getattr(classes, "__mro__", [classes])
                bases += [each for each in lineage if each.__module__.partition(".")[0] not in _NOT_PATCHED]
        guards = [each for each in kind.decorator_list if ast.unparse(each).startswith("overriding(")]
        new = {ast.literal_eval(name) for guard in guards for name in guard.args}
        for name in names_in(kind.body) if bases else ():
            # The guard takes a private name, like one that it is given, for the subclass's own.
            is_passed_over = name.startswith("_") or name in new
            is_inherited = any(hasattr(base, name) for base in filter(None, bases))
            if not is_dunder(name) and (is_inherited if is_passed_over else not guards):
                yield f"{kind.name}.{name}"


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_every_override_is_guarded(path):
    module = importlib.import_module(f"{dbt_core.__name__}.{path.stem}")
    assert list(unguarded(path.read_text(encoding="utf-8"), vars(module))) == []


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("@overriding()\nclass A(Queue):\n  def get(self): ...\n  def _mine(self): ...", []),
        ("class A(Queue):\n  def get(self): ...", ["A.get"]),
        ("def make(base):\n  class A(base):\n    def get(self): ...", ["A.get"]),
        ("@overriding('get')\nclass A(Queue):\n  def get(self): ...", ["A.get"]),
        ("@overriding()\nclass A(Queue):\n  def _mark_in_progress(self): ...", ["A._mark_in_progress"]),
    ],
)
def test_a_new_override_with_no_guard_is_found(source, found):
    from dbt.graph.queue import GraphQueue

    assert list(unguarded(source, {"Queue": GraphQueue})) == found


def test_the_guard_refuses_a_name_that_the_library_lacks():
    class Base:
        def kept(self): ...

    class Subclass(Base):
        def kept(self): ...

        def gone(self): ...

    with pytest.raises(MissingName, match="Base no longer has gone"):
        overriding()(Subclass)
    with pytest.raises(MissingName, match="no longer has gone"):
        overriding(of=Base)(Subclass)
    assert overriding("gone")(Subclass) is overriding(of=Subclass)(Subclass) is Subclass
