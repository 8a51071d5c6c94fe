"""BigQuery's REST API, for metadata and for what must work when dbt does not: ending the jobs that it left running."""

import functools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar
from urllib.parse import quote, urljoin

from google.auth.exceptions import GoogleAuthError

from runner.clock import Clock, Task
from runner.google import identity
from runner.google.errors import Refusal, is_outage
from runner.outcome import RunError
from runner.protocol import BigQueryTarget
from runner.sql import Name
from runner.warehouse.base import Invocation
from runner.warehouse.bigquery.credentials import credentials_of

T = TypeVar("T")

_CALL_SECONDS = 20
_PATIENCE_SECONDS = 30
_CANCEL_SECONDS = 120
# How far a run's clock may be from BigQuery's.
_SKEW_SECONDS = 600
# BigQuery ends a script after 24 hours, and it may have been queued for as long.
_LONGEST_JOB_SECONDS = 48 * 3600


class ApiError(RunError):
    """`status` is None for an error that passes, so that a rate limit's 403 is never taken for a denial."""

    def __init__(self, status: int | None, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_passing(self) -> bool:
        return self.status is None


class _Hidden(RunError):
    """This identity may not see what others are running."""


class BigQuery:
    """`connection` holds the fields of the dbt target, so this acts as the same identity as dbt."""

    def __init__(self, connection: BigQueryTarget, clock: Clock, credentials: Callable[[], Any] | None = None) -> None:
        """`credentials` gives dbt's own, whose token is then fetched once for both."""
        self._own_credentials = credentials
        self._connection = connection
        self._clock = clock
        default = os.environ.get("BIGQUERY_EMULATOR_HOST") or "https://bigquery.googleapis.com"
        self._endpoint = connection.get("api_endpoint") or default

    @functools.cached_property
    def credentials(self) -> Any:
        return credentials_of(self._connection, self._own_credentials and self._own_credentials())

    @functools.cached_property
    def account(self) -> str | None:
        """The address that owns our jobs. A person's credentials and federated ones may not tell it."""
        # The metadata server names its account along with the first token.
        if getattr(self.credentials, "service_account_email", None) == "default":
            self._patiently(lambda: self._reach(lambda: self.credentials.refresh(identity.token_request())))
        return identity.email_of(self.credentials)

    @functools.cached_property
    def _session(self) -> Any:
        return identity.session_for(self.credentials)

    def call(self, method: str, path: str, body: object = None, seconds: float = _PATIENCE_SECONDS) -> dict[str, Any]:
        """`path` may also be the whole address of another of Google's APIs."""
        return self._patiently(lambda: self._send(method, path, body), seconds)

    def _patiently(self, attempt: Callable[[], T], seconds: float = _PATIENCE_SECONDS) -> T:
        deadline, backoff = self._clock.now() + seconds, 0.25
        while True:
            try:
                return attempt()
            except ApiError as error:
                if not error.is_passing or self._clock.now() + backoff > deadline:
                    raise
            self._clock.pause(backoff)
            backoff = min(backoff * 1.5, 4)

    def _reach(self, request: Callable[[], T]) -> T:
        try:
            return Task(self._clock, request).result(_CALL_SECONDS)
        except Exception as error:
            if isinstance(error, TimeoutError) or is_outage(error):
                raise ApiError(None, f"BigQuery did not answer: {error}") from None
            if isinstance(error, GoogleAuthError):
                raise ApiError(401, f"The credentials were rejected: {error}") from None
            raise

    def _send(self, method: str, path: str, body: object = None, **query: object) -> dict[str, Any]:
        def request() -> dict[str, Any]:
            url = urljoin(f"{self._endpoint}/bigquery/v2/", path)
            response = self._session.request(method, url, params=query, json=body, timeout=_CALL_SECONDS)
            if not response.ok:
                refusal = Refusal.of(response)
                raise ApiError(None if refusal.is_passing else refusal.status, refusal.message)
            return dict(response.json()) if response.content else {}

        return self._reach(request)

    def cancel_orphans(self, invocation: Invocation, warn: Callable[[str], None]) -> int:
        """As `cancel_jobs`, for an earlier run. It may have had another identity, whose jobs are not listed as ours."""
        owner = invocation.get("account")
        if owner and owner == self.account:
            return self.cancel_jobs(invocation)
        try:
            return self.cancel_jobs(invocation, all_users=True)
        except _Hidden:
            jobs, us = _name(invocation), identity.describe(self.credentials)
        if "account" not in invocation or owner == self.account:
            warn(f"It is not on record who started {jobs}. Only those of {us} can be found and cancelled.")
            return self.cancel_jobs(invocation)
        if self._clock.wall() - invocation["until"] > _LONGEST_JOB_SECONDS:
            return 0
        raise RunError(
            f"An earlier run as {owner or 'another account'} may have left {jobs} running, and {us} may not see them. "
            f"Run a build as that account, or grant {us} roles/bigquery.resourceViewer on the project, "
            "or make sure that they have ended and delete the lease that names them from leases/ in the store."
        )

    def cancel_jobs(self, invocation: Invocation, all_users: bool = False) -> int:
        """Cancel the jobs of one dbt invocation, wait until they have ended, and say how many there were."""
        deadline = self._clock.now() + _CANCEL_SECONDS
        cancelled: set[str] = set()

        def sweep() -> None:
            running = [job["jobReference"] for job in self._running_jobs(invocation, all_users, deadline)]
            errors: list[ApiError] = []
            self._clock.each(functools.partial(self._cancel, invocation, cancelled, errors), running)
            if errors and not all_users:
                raise errors[0]
            if running:
                # Another identity's job can be waited for even if we may not cancel it.
                raise ApiError(None, str(errors[0]) if errors else f"{len(running)} did not end")

        try:
            self._patiently(sweep, _CANCEL_SECONDS)
        except ApiError as error:
            if all_users and error.status == 403:
                raise _Hidden from None
            us = identity.describe(self.credentials)
            raise RunError(f"Could not cancel {_name(invocation)}, as {us}: {str(error).rstrip('.')}.") from None
        return len(cancelled)

    def _cancel(
        self,
        invocation: Invocation,
        cancelled: set[str],
        errors: list[ApiError],
        job: Mapping[str, str],
    ) -> None:
        """One job's error must not spare the others."""
        if job["jobId"] in cancelled:
            return
        path = f"projects/{quote(str(invocation['project']))}/jobs/{quote(job['jobId'])}/cancel"
        try:
            self._send("POST", path, location=job.get("location") or invocation["location"])
            cancelled.add(job["jobId"])
        except ApiError as error:
            errors.append(error)

    def _running_jobs(self, invocation: Invocation, all_users: bool, deadline: float) -> Iterator[dict[str, Any]]:
        query: dict[str, object] = {"stateFilter": ["pending", "running"], "projection": "full"}
        # Without a lower bound, BigQuery pages through six months of history.
        since = invocation.get("since", self._clock.wall() - _LONGEST_JOB_SECONDS)
        query["minCreationTime"] = int((since - _SKEW_SECONDS) * 1000)
        if all_users:
            query |= {"allUsers": "true", "maxCreationTime": int((invocation["until"] + _SKEW_SECONDS) * 1000)}
        while True:
            page = self._send("GET", f"projects/{quote(str(invocation['project']))}/jobs", **query)
            for job in page.get("jobs", []):
                labels = job.get("configuration", {}).get("labels", {})
                if labels.get("dbt_invocation_id") == invocation["id"]:
                    yield job
                elif all_users and not labels and _may_belong(job, invocation.get("account")):
                    # Without bigquery.jobs.listAll, the jobs of others come with their details taken out.
                    raise _Hidden
            if not (token := page.get("nextPageToken")):
                return
            if self._clock.now() >= deadline:
                raise ApiError(None, "the list of jobs did not end")
            query["pageToken"] = token


def _may_belong(job: Mapping[str, Any], account: str | None) -> bool:
    starter = job.get("user_email", "")
    return account in (None, starter) or "@" not in starter


def _name(invocation: Invocation) -> str:
    return f"the BigQuery jobs labelled dbt_invocation_id:{invocation['id']} in {invocation['project']}"


def quoted(name: Name) -> str:
    return ".".join("`" + part.replace("\\", "\\\\").replace("`", "\\`") + "`" for part in name)
