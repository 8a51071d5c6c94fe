"""The credentials that dbt-bigquery makes of a profile's target, made without importing dbt."""

import base64
import json
from collections.abc import Mapping, Sequence
from typing import Any

from google.auth import identity_pool, impersonated_credentials
from google.auth.credentials import Scoped
from google.auth.exceptions import RefreshError
from google.oauth2 import credentials as user_credentials
from google.oauth2 import service_account

from runner.google import identity
from runner.outcome import RunError

TOKEN_EXCHANGE = "https://sts.googleapis.com/v1/token"


def credentials_of(target: Mapping[str, Any], dbts: Any = None) -> Any:
    credentials = dbts or _acting_credentials(target)
    return credentials.with_quota_project(project) if (project := target.get("quota_project")) else credentials


def _acting_credentials(target: Mapping[str, Any]) -> Any:
    scopes = list(target.get("scopes") or identity.SCOPES)
    try:
        credentials = _own_credentials(target, scopes)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise RunError(f"Could not read the credentials in the dbt profile: {error}") from None
    if account := target.get("impersonate_service_account"):
        credentials = impersonated_credentials.Credentials(credentials, account, scopes)
    return credentials


def _own_credentials(target: Mapping[str, Any], scopes: Sequence[str]) -> Any:
    match target.get("method"):
        case "service-account":
            return service_account.Credentials.from_service_account_file(target["keyfile"], scopes=scopes)
        case "service-account-json":
            key = target["keyfile_json"]
            key = json.loads(base64.b64decode(key)) if isinstance(key, str) else key
            return service_account.Credentials.from_service_account_info(key, scopes=scopes)
        case "oauth-secrets":
            names = ("token", "refresh_token", "client_id", "client_secret", "token_uri")
            return user_credentials.Credentials(**{name: target.get(name) for name in names}, scopes=scopes)
        case "external-oauth-wif":
            return identity_pool.Credentials(
                audience=target["workload_pool_provider_path"],
                subject_token_type="urn:ietf:params:oauth:token-type:jwt",
                token_url=TOKEN_EXCHANGE,
                subject_token_supplier=_IdentityProvider(target["token_endpoint"] or {}),
                service_account_impersonation_url=target.get("service_account_impersonation_url"),
                scopes=scopes,
            )
        case "oauth" | None:
            default = identity.default_credentials()
            return default.with_scopes(scopes) if isinstance(default, Scoped) else default
        case unknown:
            raise ValueError(f"dbt-runner does not know the method {unknown!r}")


class _IdentityProvider(identity_pool.SubjectTokenSupplier):  # type: ignore[misc]
    def __init__(self, endpoint: Mapping[str, str]) -> None:
        self._url, self._form = endpoint["request_url"], endpoint["request_data"]

    def get_subject_token(self, context: object, request: Any) -> str:
        headers = {"accept": "application/json", "content-type": "application/x-www-form-urlencoded"}
        response = request(self._url, method="POST", body=self._form, headers=headers)
        try:
            return str(json.loads(response.data)["access_token"])
        except (KeyError, TypeError, ValueError):
            raise RefreshError(f"The profile's token_endpoint answered {response.status} with no token.") from None
