"""The Google identity that this process runs as."""

import functools
import warnings
from typing import Any, NamedTuple

import google.auth
import requests
from google.auth.exceptions import DefaultCredentialsError
from google.auth.transport.requests import AuthorizedSession, Request

from runner.google.errors import raise_if_passing
from runner.outcome import RunError

SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]


class Identity(NamedTuple):
    credentials: Any
    project: str | None


@functools.cache
def default_identity() -> Identity:
    try:
        with warnings.catch_warnings(action="ignore"):
            return Identity(*google.auth.default(scopes=SCOPES))
    except DefaultCredentialsError as error:
        raise RunError(
            "Found no Google credentials. On Cloud Run, give the job a service account; elsewhere run "
            f"`gcloud auth application-default login` or set GOOGLE_APPLICATION_CREDENTIALS. ({error})"
        ) from None


def default_credentials() -> Any:
    return default_identity().credentials


def token_request() -> Any:
    session = requests.Session()
    session.hooks["response"].append(raise_if_passing)
    return Request(session)


def session_for(credentials: Any) -> Any:
    session = AuthorizedSession(credentials, auth_request=token_request())
    # Stamps are taken on more threads than the ten for which a session keeps connections.
    session.mount("https://", requests.adapters.HTTPAdapter(pool_maxsize=32))
    session.configure_mtls_channel()
    return session


def email_of(credentials: Any) -> str | None:
    email = getattr(credentials, "service_account_email", None) or getattr(credentials, "account", None)
    return email if email and "@" in email else None


def describe(credentials: Any) -> str:
    return email_of(credentials) or "the signed-in account"
