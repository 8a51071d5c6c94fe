"""From the exception that ended dbt to a verdict whose message names the fix."""

import re
from collections.abc import Iterator

from dbt.adapters.exceptions import FailedToConnectError
from dbt.cli.exceptions import DbtUsageException
from dbt.exceptions import DbtProfileError, UninstalledPackagesFoundError
from dbt_common.exceptions import DbtBaseException
from google.auth.exceptions import GoogleAuthError

from runner.outcome import Refused
from runner.protocol import Order, Verdict
from runner.worker.dbt.events import tidy
from runner.worker.dbt.parse_failure import diagnose


def explain(error: Exception, order: Order, is_parsed: bool, is_building: bool) -> Verdict:
    """A fault of the runner's own is raised again."""
    if isinstance(error, MemoryError):
        raise error
    if isinstance(error, Refused):
        return Verdict("refused", str(error))
    text = tidy(str(error)) or repr(error)
    chain = list(_causes(error))
    cannot_connect = any(isinstance(cause, GoogleAuthError | FailedToConnectError) for cause in chain)
    if is_building or cannot_connect or isinstance(error, OSError):
        return Verdict("error", f"dbt could not run: {text}")
    if is_parsed and not isinstance(error, DbtBaseException):
        raise error
    refusal = Verdict("refused", _refusal(error, re.sub(r"^\w+ Error\s+", "", text), order))
    return diagnose(refusal, chain, order) if order.command == "prepare" else refusal


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__


def _refusal(error: Exception, text: str, order: Order) -> str:
    project = f"DBT_PROJECT_DIR={order.project_dir!r}"
    if isinstance(error, DbtProfileError) and error.result_type == "invalid_target" and order.target:
        return f"DBT_TARGET={order.target!r} is not in the profile. {' '.join(text.split())}"
    if isinstance(error, UninstalledPackagesFoundError):
        return f"{project} lacks its dbt packages. Run `dbt deps` or `dbt-runner prepare` there."
    if isinstance(error, DbtUsageException):
        return f"dbt refused its arguments {order.build_args} or a DBT_* variable: {text}"
    if order.command == "deps":
        return f"The dbt packages of {project} could not be installed: {text}"
    return f"The project in {project} does not parse. Mend this: {text}"
