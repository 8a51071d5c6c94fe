"""The manual's links lead somewhere, and its reference is complete."""

import re
import subprocess
from typing import get_args

import click
import pytest

from runner.cli.main import cli
from runner.outcome import Outcome
from runner.settings.options import OPTIONS
from tests.rig.processes import ROOT

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text(encoding="utf-8"))


def links(page):
    """Each link within the repository, as a path and an anchor."""
    targets = re.findall(r"\]\(([^)\s]+)\)", prose(page))
    parts = (target.partition("#") for target in targets if "://" not in target)
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in parts]


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"(?m)^#+ (.+)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def exists(path, anchor):
    return path.exists() and (not anchor or anchor in anchors(path))


def entries(page):
    """The code in the first cell of each table row. A mention elsewhere is no entry."""
    return re.findall(r"`([^`]+)`", " ".join(re.findall(r"(?m)^\|([^|]*)\|", prose(DOCS / page))))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_each_link_leads_somewhere(page):
    assert [link for link in links(page) if not exists(*link)] == []


def test_each_page_that_another_file_names_exists():
    # A name after a slash is in some other folder, such as a test's own project.
    pattern = r"(^|[^/[:alnum:]])docs/[[:alnum:]_/-]+\.md(#[[:alnum:]_-]+)?"
    command = ["git", "grep", "--untracked", "-IoE", pattern, "--", ":!*.md"]
    found = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    mentions = re.findall(r"(?m)^(.+?):.?(docs/[^#\n]+)#?(.*)", found)

    assert mentions
    assert [(file, path, anchor) for file, path, anchor in mentions if not exists(ROOT / path, anchor)] == []


def test_the_index_has_every_page():
    index = DOCS / "README.md"
    assert set(DOCS.rglob("*.md")) - {path for path, _ in links(index)} == {index}


def test_each_setting_has_an_entry():
    assert {option.variable for option in OPTIONS.values()} - set(entries("settings.md")) == set()


@pytest.mark.parametrize("name", cli.commands)
def test_each_command_has_an_entry_with_its_own_flags(name):
    (usage,) = (entry for entry in entries("settings.md") if f"{entry} ".startswith(f"{name} "))
    command = cli.commands[name]
    # dbt's other commands share the flags of `build`.
    is_alias = name != "build" and command.params == cli.commands["build"].params
    own = [each.opts[0] for each in command.params if isinstance(each, click.Option) and each.name not in OPTIONS]

    assert sorted(re.findall(r"--[\w-]+", usage)) == ([] if is_alias else sorted(own))


def test_each_outcome_has_an_entry():
    assert set(re.findall(r"(?m)^\| \d[^|]*\| `(\w+)`", prose(DOCS / "settings.md"))) == set(get_args(Outcome))


def test_each_terraform_variable_output_and_job_setting_has_an_entry():
    module = "\n".join(path.read_text() for path in (ROOT / "cloudrun/terraform").glob("*.tf"))
    names = re.findall(r'(?m)^(?:variable|output) "(\w+)"', module)
    names += re.findall(r"(?m)^ +(\w+) +=", re.search(r"(?s)job_defaults = \{\n(.*?)\n  \}", module)[1])

    assert set(entries("terraform.md")) == set(names)
