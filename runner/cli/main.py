"""The dbt-runner command. Each subcommand imports what it needs, to keep an idle check quick."""

import functools
import gc
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click

from runner import __version__
from runner.cli.arguments import RUN_COMMANDS, command_first, flag_of, normalise, raw_settings
from runner.cli.console import Console
from runner.cli.process import Process
from runner.outcome import Ending, Refused
from runner.settings.options import OPTIONS, RawSettings

_PROJECT_SETTINGS = ("project_dir", "profiles_dir", "target", "vars")
_STORE_SETTINGS = ("store", "trigger", "project_dir")
_CI_SETTINGS = (
    *("production_store", "store", *_PROJECT_SETTINGS, "select", "exclude", "selector", "full_refresh", "reuse"),
    *("audit_columns", "max_bytes_billed", "lock_ttl", "lock_wait", "log_format"),
)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="dbt-runner")
def cli() -> None:
    """Run dbt as a Cloud Run job. Every setting is a flag and a variable; the flag wins."""


def _command(settings: Iterable[str], passes_on: bool = False) -> Callable[[Callable[..., None]], click.Command]:
    """A command with the flags of these settings. With `passes_on`, the arguments that it does not know are dbt's."""

    def add(function: Callable[..., None]) -> click.Command:
        @functools.wraps(function)
        def run(dbt_args: tuple[str, ...] = (), **given: Any) -> None:
            name = str(click.get_current_context().info_name)
            flags = {setting: given.pop(setting) for setting in OPTIONS if setting in given}
            console = _console_for(name, raw_settings(flags, dbt_args, name if name in RUN_COMMANDS else "build"))
            try:
                function(console, **given)
            except Ending as ending:
                console.end(ending)

        rest = [click.Argument(["dbt_args"], nargs=-1, type=click.UNPROCESSED)] if passes_on else []
        params = [*map(flag_of, settings), *rest]
        return cli.command(params=params, context_settings={"ignore_unknown_options": passes_on})(run)

    return add


def _console_for(command: str, raw: RawSettings) -> Console:
    return Process(raw) if command in (*RUN_COMMANDS, "ci") else Console(raw)


@_command(OPTIONS, passes_on=True)
@click.option("--force", is_flag=True, help="Build a held trigger, and take as it is a table whose record is in doubt.")
def build(process: Process, force: bool) -> None:
    """Build the selection and all it needs, then consume the trigger. Other arguments go to dbt."""
    process.apply_log_format()
    process.run(process.raw, force)


for _name in RUN_COMMANDS[1:]:
    _help = f"`dbt {_name}`, with nothing added to its selection."
    cli.add_command(click.Command(_name, build.context_settings, build.callback, build.params, _help))


@_command(_CI_SETTINGS, passes_on=True)
@click.option("--pr", required=True, metavar="ID", help="The pull request's number.")
@click.option("--summary", type=click.Path(path_type=Path), help="Write what was found here, as Markdown.")
@click.option("--clean", is_flag=True, help="Drop this pull request's datasets.")
@click.option("--force", is_flag=True, help="Build even if production has none of the project's tables.")
def ci(process: Process, pr: str, summary: Path | None, clean: bool, force: bool) -> None:
    """Build what a pull request changes beside production, and compare the two."""
    from runner.cli.ci import ci

    ci(process, pr, clean, summary, force)


@_command(OPTIONS, passes_on=True)
@click.option("--json", "as_json", is_flag=True, help="Print the plan for a program.")
def plan(console: Console, as_json: bool) -> None:
    """Show what `build` would run, and why. Touches neither the warehouse nor the trigger."""
    from runner.cli.plan import plan

    plan(console, as_json)


@_command(_PROJECT_SETTINGS)
def prepare(console: Console) -> None:
    """Install dbt packages and parse the project, so that `build` starts warm. Needs no credentials."""
    from runner.cli.prepare import prepare

    prepare(console)


@_command(OPTIONS, passes_on=True)
def status(console: Console) -> None:
    """Show each job's last outcome and what is running, then this job's triggers, lock and attempts."""
    from runner.cli.status import status

    status(console)


@_command(_STORE_SETTINGS)
@click.option("--limit", type=click.IntRange(1, 10_000), default=20, show_default=True, help="How many runs.")
@click.option("--json", "as_json", is_flag=True, help="Print the runs for a program.")
@click.option("--job", metavar="NAME", help="Only the runs of this job, as `status` names it.")
def history(console: Console, limit: int, job: str | None, as_json: bool) -> None:
    """List the latest runs in the store."""
    from runner.cli.history import history

    history(console, limit, as_json, job)


@_command(_STORE_SETTINGS)
@click.argument("run", required=False)
@click.option("--all", "all_jobs", is_flag=True, help="Write the overview of all jobs instead.")
@click.option("--output", "-o", type=click.Path(path_type=Path), help="By default report.html, or overview.html.")
def report(console: Console, run: str | None, all_jobs: bool, output: Path | None) -> None:
    """Write the HTML report of a run, by default the latest."""
    from runner.cli.history import overview, report

    if all_jobs and run:
        raise Refused(
            f"--all covers every job, so it takes no run. Drop --all or {run!r}, or put --output before a file."
        )
    if all_jobs:
        overview(console, output or Path("overview.html"))
    else:
        report(console, run, output or Path("report.html"))


@_command(["project_dir", "profiles_dir"])
@click.option("--target", multiple=True, help="The target that the jobs follow. By default, the one named like prod.")
@click.option("--upgrade", is_flag=True, help="Bring an earlier init's files to this version, and keep your edits.")
def init(console: Console, upgrade: bool) -> None:
    """Add the files that deploy this dbt repository to Cloud Run. Overwrites none of yours."""
    from runner.cli.init.command import init

    init(console, upgrade)


@_command(OPTIONS, passes_on=True)
def doctor(console: Console) -> None:
    """Check the settings and every permission that `build` needs. Changes no data."""
    from runner.cli.doctor.command import doctor

    doctor(console)


def main() -> None:
    # Importing Google's client makes many objects and no garbage.
    gc.set_threshold(50_000)
    _open_closed_streams()
    try:
        sys.exit(cli.main(normalise(sys.argv[1:]), prog_name="dbt-runner", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as usage:
        usage.show()
        sys.exit(usage.exit_code)
    except click.Abort:
        sys.exit(130)
    except click.ClickException as mistake:
        refusal = Refused(f"{mistake.format_message()} See dbt-runner --help.")
    except Refused as refused:
        refusal = refused
    _console_for(command_first(sys.argv[1:])[0], raw_settings({})).end(refusal)


def _open_closed_streams() -> None:
    """Otherwise the next file or pipe that is opened would take a closed stream's place."""
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, Path(os.devnull).open("r+"))  # noqa: SIM115
