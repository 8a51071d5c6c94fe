import pytest

from runner.cli.console import Console
from runner.cli.init.command import init
from runner.settings.options import RawSettings
from tests.rig.repository import PROJECT, write


@pytest.fixture
def repo(tmp_path, monkeypatch):
    folder = tmp_path / "repo"
    write(folder, {"dbt_project.yml": PROJECT})
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    return folder


@pytest.fixture
def run(capsys):
    """`dbt-runner init` in this process. It gives what was printed."""

    def run(upgrade=False, **flags):
        init(Console(RawSettings(flags, {})), upgrade)
        return capsys.readouterr().out

    return run
