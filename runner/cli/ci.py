"""`dbt-runner ci`: a run that checks a pull request, and the summary of it."""

import contextlib
from pathlib import Path
from typing import NoReturn

from runner import settings
from runner.cli.process import Process
from runner.coordination.pushes import Push
from runner.outcome import Ending, Refused, RunError
from runner.project.pull_request import Findings
from runner.reporting.pull_request_summary import summary
from runner.reporting.status import RunStatus
from runner.run.services import Services
from runner.settings.options import RawSettings
from runner.settings.pull_request import for_pull_request, production_store
from runner.state.ledger import LEDGER
from runner.store.base import MissingBucket, MissingFolder


def ci(process: Process, typed_id: str, cleans: bool, output: Path | None, force: bool) -> NoReturn:
    process.apply_log_format()
    raw, services, execution = process.raw, process.services, process.execution
    try:
        _write(output, None)
        own = for_pull_request(raw, typed_id, cleans, execution)
        if not cleans:
            _require_build(raw, services)
        store = services.store(settings.store_location(own, execution))
        push = Push(store, execution)
        push.supersede_others()
    except Ending as ending:
        with contextlib.suppress(Ending):
            _write(output, summary(ending, None, Findings(), process.mask))
        raise

    def summarise(ending: Ending, status: RunStatus, findings: Findings) -> None:
        push.look()
        if not push.is_superseded:
            _write(output, summary(ending, status, findings, process.mask))

    process.run(own, force, summarise)


def _require_build(raw: RawSettings, services: Services) -> None:
    store = services.store(production_store(raw))
    try:
        has_build = next(store.list(LEDGER, page_size=1), None)
    except (MissingFolder, MissingBucket):
        raise Refused(
            f"{raw.label('production_store')} does not exist. Set it to the DBT_RUNNER_STORE of production's jobs."
        ) from None
    if not has_build:
        raise Refused(
            f"{raw.label('production_store')} has no build on record. Check that it is the DBT_RUNNER_STORE of "
            "production's jobs, and let them run once with this version of dbt-runner."
        )


def _write(output: Path | None, text: str | None) -> None:
    """With no text it removes the file, so that an earlier check's summary is never posted for this one."""
    try:
        if output:
            output.parent.mkdir(parents=True, exist_ok=True)
            output.write_text(text or "", encoding="utf-8", errors="replace")
            if text is None and output.is_file() and not output.is_symlink():
                output.unlink()
    except OSError as error:
        raise RunError(f"Could not write --summary {output}: {error.strerror}.") from None
