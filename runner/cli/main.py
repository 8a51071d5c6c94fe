"""The dbt-runner command. Each subcommand imports what it needs, to keep an idle check quick."""

import gc
import os
import sys
from pathlib import Path
from typing import Any

import click

from runner import __version__
from runner.cli.arguments import PROJECT_SETTINGS, RUN_COMMANDS, command_of, normalise, raw_settings, setting_flags
from runner.outcome import Ending, Refused

_STORE_SETTINGS = ("store", "trigger", "project_dir")
_CI_SETTINGS = (
    *("production_store", "store", *PROJECT_SETTINGS, "select", "exclude", "selector", "full_refresh", "reuse"),
    *("audit_columns", "max_bytes_billed", "lock_ttl", "lock_wait", "log_format"),
)
_PASS_ON = {"ignore_unknown_options": True}
_dbt_args = click.argument("dbt_args", nargs=-1, type=click.UNPROCESSED)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="dbt-runner")
def cli() -> None:
    """Run dbt as a Cloud Run job. Every setting is a flag and a variable; the flag wins."""


@cli.command(context_settings=_PASS_ON)
@setting_flags()
@click.option("--force", is_flag=True, help="Build a held trigger, and take as it is a table whose record is in doubt.")
@_dbt_args
def build(force: bool, dbt_args: tuple[str, ...], **flags: Any) -> None:
    """Build the selection and all it needs, then consume the trigger. Other arguments go to dbt."""
    from runner.cli.build import build

    build(raw_settings(flags, dbt_args, str(click.get_current_context().info_name)), force)


for _name in RUN_COMMANDS[1:]:
    _help = f"`dbt {_name}`, with nothing added to its selection."
    cli.add_command(click.Command(_name, _PASS_ON, build.callback, build.params, _help))


@cli.command(context_settings=_PASS_ON)
@click.option("--pr", required=True, metavar="ID", help="The pull request's number.")
@click.option("--summary", type=click.Path(path_type=Path), help="Write what was found here, as Markdown.")
@click.option("--clean", is_flag=True, help="Drop this pull request's datasets.")
@click.option("--force", is_flag=True, help="Build even if production has none of the project's tables.")
@setting_flags(*_CI_SETTINGS)
@_dbt_args
def ci(pr: str, summary: Path | None, clean: bool, force: bool, dbt_args: tuple[str, ...], **flags: Any) -> None:
    """Build what a pull request changes beside production, and compare the two."""
    from runner.cli.ci import ci

    ci(raw_settings(flags, dbt_args), pr, clean, summary, force)


@cli.command(context_settings=_PASS_ON)
@setting_flags()
@click.option("--json", "as_json", is_flag=True, help="Print the plan for a program.")
@_dbt_args
def plan(as_json: bool, dbt_args: tuple[str, ...], **flags: Any) -> None:
    """Show what `build` would run, and why. Touches neither the warehouse nor the trigger."""
    from runner.cli.plan import plan

    plan(raw_settings(flags, dbt_args), as_json)


@cli.command()
@setting_flags(*PROJECT_SETTINGS)
def prepare(**flags: Any) -> None:
    """Install dbt packages and parse the project, so that `build` starts warm. Needs no credentials."""
    from runner.cli.prepare import prepare

    prepare(raw_settings(flags))


@cli.command(context_settings=_PASS_ON)
@setting_flags()
@_dbt_args
def status(dbt_args: tuple[str, ...], **flags: Any) -> None:
    """Show each job's last outcome and what is running, then this job's triggers, lock and attempts."""
    from runner.cli.status import status

    status(raw_settings(flags, dbt_args))


@cli.command()
@setting_flags(*_STORE_SETTINGS)
@click.option("--limit", type=click.IntRange(1, 10_000), default=20, show_default=True, help="How many runs.")
@click.option("--json", "as_json", is_flag=True, help="Print the runs for a program.")
@click.option("--job", metavar="NAME", help="Only the runs of this job, as `status` names it.")
def history(limit: int, job: str | None, as_json: bool, **flags: Any) -> None:
    """List the latest runs in the store."""
    from runner.cli.history import history

    history(raw_settings(flags), limit, as_json, job)


@cli.command()
@setting_flags(*_STORE_SETTINGS)
@click.argument("run", required=False)
@click.option("--all", "all_jobs", is_flag=True, help="Write the overview of all jobs instead.")
@click.option("--output", "-o", type=click.Path(path_type=Path), help="By default report.html, or overview.html.")
def report(run: str | None, all_jobs: bool, output: Path | None, **flags: Any) -> None:
    """Write the HTML report of a run, by default the latest."""
    from runner.cli.history import overview, report

    if all_jobs and run:
        raise Refused(
            f"--all covers every job, so it takes no run. Drop --all or {run!r}, or put --output before a file."
        )
    if all_jobs:
        overview(raw_settings(flags), output or Path("overview.html"))
    else:
        report(raw_settings(flags), run, output or Path("report.html"))


@cli.command()
@setting_flags("project_dir", "profiles_dir")
@click.option("--target", multiple=True, help="The target that the jobs follow. By default, the one named like prod.")
@click.option("--upgrade", is_flag=True, help="Bring an earlier init's files to this version, and keep your edits.")
def init(upgrade: bool, **flags: Any) -> None:
    """Add the files that deploy this dbt repository to Cloud Run. Overwrites none of yours."""
    from runner.cli.init.command import init

    init(raw_settings(flags), upgrade)


@cli.command(context_settings=_PASS_ON)
@setting_flags()
@_dbt_args
def doctor(dbt_args: tuple[str, ...], **flags: Any) -> None:
    """Check the settings and every permission that `build` needs. Changes no data."""
    from runner.cli.doctor.command import doctor

    doctor(raw_settings(flags, dbt_args))


def main() -> None:
    # Importing Google's client makes many objects and no garbage.
    gc.set_threshold(50_000)
    _open_closed_streams()
    try:
        sys.exit(cli.main(normalise(sys.argv[1:]), prog_name="dbt-runner", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as usage:
        usage.show()
        sys.exit(usage.exit_code)
    except click.ClickException as mistake:
        _end(Refused(f"{mistake.format_message()} See dbt-runner --help."))
    except click.Abort:
        sys.exit(130)
    except Ending as ending:
        _end(ending)


def _open_closed_streams() -> None:
    """Otherwise the next file or pipe that is opened would take a closed stream's place."""
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, Path(os.devnull).open("r+"))  # noqa: SIM115


def _end(ending: Ending) -> None:
    from runner.cli.console import mask_for, say

    raw = raw_settings({})
    if command_of(sys.argv[1:]) in (*RUN_COMMANDS, "ci"):
        from runner.cli.build import Process

        Process(raw).end_before_start(ending)
    say(f"{ending.outcome}: {mask_for(raw)(str(ending))}", err=True)
    sys.exit(ending.exit_code)
