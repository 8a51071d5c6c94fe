"""The rules of the layout that import-linter cannot hold."""

import ast
from collections import Counter

import pytest

from tests.rig.processes import ROOT

RUNNER = ROOT / "runner"
FILES = [path.relative_to(RUNNER) for path in RUNNER.rglob("*.*") if path.suffix != ".pyc"]
WAREHOUSES = ("bigquery", "duckdb")
# `init` looks in the user's profiles.yml for a target to deploy, and has no warehouse to ask.
MAY_ASK = ("warehouse/", "sql/", "cli/init/profile.py")


def questions(source):
    """The lines that spell a warehouse's name as dbt does, or ask for the class of one."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Constant) and node.value in WAREHOUSES:
            yield node.lineno
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("isinstance", "issubclass"):
            yield from (node.lineno for name in WAREHOUSES if name in ast.unparse(node.args[1]).lower())


def test_no_folder_has_over_twenty_files():
    assert {folder: files for folder, files in Counter(path.parent for path in FILES).items() if files > 20} == {}


def test_at_most_eight_modules_lie_at_the_top():
    assert len(list(RUNNER.glob("*.py"))) <= 8


def test_only_warehouse_and_sql_ask_which_warehouse_it_is():
    modules = [path for path in FILES if path.suffix == ".py" and not path.as_posix().startswith(MAY_ASK)]
    assert [f"{path}:{line}" for path in modules for line in questions((RUNNER / path).read_bytes())] == []


@pytest.mark.parametrize("source", ["kind == 'duckdb'", "{'bigquery': 1}[kind]", "isinstance(it, BigQueryWarehouse)"])
def test_such_a_question_is_found(source):
    assert list(questions(source)) == [1]


def test_each_room_has_its_tests():
    rooms = {path.parts[0] for path in FILES if len(path.parts) > 1}
    assert {room for room in rooms if not any((ROOT / "tests" / room).rglob("test_*.py"))} == set()
