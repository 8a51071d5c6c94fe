"""Cloud Storage as a store."""

import base64
import contextlib
import functools
import mimetypes
import os
import re
from collections.abc import Iterator
from typing import Any

import google_crc32c
from google.api_core import exceptions
from google.auth.credentials import AnonymousCredentials
from google.auth.exceptions import GoogleAuthError
from google.cloud import storage
from google.resumable_media import DataCorruption

from runner.google import identity
from runner.google.errors import Refusal, is_outage
from runner.outcome import RunError
from runner.store.base import Conflict, Entry, MissingBucket, Page, Stored, Unavailable
from runner.store.location import Location

# The client would retry for two minutes; `Store` retries, and knows when to stop.
_ONE_TRY = {"retry": None, "timeout": 60}
# The reasons of a 403 that a role can mend. A download's error has none.
_DENIALS = (None, "forbidden", "insufficientPermissions")
# A hold is reported to come with a denial's reason, so only its message tells it apart.
_HOLD = re.compile(r"is under active [\w-]+ hold")


@functools.cache
def storage_credentials() -> Any:
    return AnonymousCredentials() if os.environ.get("STORAGE_EMULATOR_HOST") else identity.default_credentials()


class CloudStorage:
    write_interval = 1.0

    def __init__(self, location: Location, credentials: Any = None) -> None:
        self.location = location
        self._given_credentials = credentials

    @property
    def _credentials(self) -> Any:
        return self._given_credentials or storage_credentials()

    @functools.cached_property
    def _bucket(self) -> Any:
        session = identity.session_for(self._credentials)
        return storage.Client(project=None, credentials=self._credentials, _http=session).bucket(self.location.bucket)

    def _blob(self, name: str) -> Any:
        # Always a new handle: a fetched one would send its own generation along.
        return self._bucket.blob(self.location.path + name)

    def read(self, name: str) -> Stored | None:
        with self._reporting("read", name, "storage.objects.get"):
            blob = self._blob(name)
            try:
                data = blob.download_as_bytes(**_ONE_TRY)
            except exceptions.NotFound:
                return None
            return Stored(data, str(blob.generation))

    def write(self, name: str, data: bytes, if_generation: str | None) -> str:
        kind, encoding = mimetypes.guess_type(name)
        with self._reporting("write", name, "storage.objects.create and storage.objects.delete"):
            blob = self._blob(name)
            # Given the checksum first, the server refuses damaged data. The client's own check comes after the
            # object was replaced, and then deletes it with no precondition.
            blob.crc32c = checksum = base64.b64encode(google_crc32c.value(data).to_bytes(4)).decode()
            try:
                blob.upload_from_string(
                    data,
                    content_type=kind if kind and not encoding else "application/octet-stream",
                    if_generation_match=None if if_generation is None else int(if_generation),
                    checksum=None,
                    **_ONE_TRY,
                )
            except exceptions.GoogleAPICallError as error:
                if _must_start_over(error.response, checksum):
                    raise Unavailable(f"The upload of {self.location}{name} broke off: {error.code}") from None
                raise
            return str(blob.generation)

    def delete(self, name: str, if_generation: str) -> None:
        with (
            self._reporting("delete", name, "storage.objects.delete"),
            contextlib.suppress(exceptions.NotFound),
        ):
            self._blob(name).delete(if_generation_match=int(if_generation), **_ONE_TRY)

    def page(self, prefix: str, token: str | None, size: int, recursive: bool) -> Page:
        with self._reporting("list", prefix, "storage.objects.list"):
            listing = self._bucket.list_blobs(
                prefix=self.location.path + prefix,
                delimiter=None if recursive else "/",
                page_token=token,
                page_size=size,
                fields="items(name,generation,size),nextPageToken",
                **_ONE_TRY,
            )
            entries = [
                Entry(blob.name.removeprefix(self.location.path), str(blob.generation), blob.size)
                for blob in next(listing.pages)
            ]
            return Page(entries, listing.next_page_token)

    def held_permissions(self, wanted: list[str]) -> list[str]:
        with self._reporting("check", "", "access"):
            return list(self._bucket.test_iam_permissions(wanted, timeout=20, retry=None))

    @contextlib.contextmanager
    def _reporting(self, verb: str, name: str, permission: str) -> Iterator[None]:
        failure, bucket = f"Could not {verb} {self.location}{name}", self.location.bucket
        try:
            yield
        except exceptions.PreconditionFailed:
            raise Conflict(name) from None
        except exceptions.NotFound:
            raise MissingBucket(f"{failure}: the bucket {bucket} does not exist. Check its name.") from None
        except exceptions.GoogleAPICallError as error:
            refusal = Refusal.of(error.response)
            if refusal.status == 403 and refusal.reason in _DENIALS and not _HOLD.search(refusal.message):
                raise RunError(
                    f"{failure}: {identity.describe(self._credentials)} needs {permission} on the bucket {bucket}. "
                    f"Grant it roles/storage.objectUser there. Cloud Storage said: {refusal.message}"
                ) from None
            kind = Unavailable if refusal.is_passing else RunError
            raise kind(f"{failure}: {refusal.status} {refusal.message}") from None
        except Exception as error:
            if isinstance(error, DataCorruption) or is_outage(error):
                raise Unavailable(f"{failure}: {error}") from None
            if isinstance(error, GoogleAuthError):
                owner = identity.describe(self._credentials)
                raise RunError(f"{failure}: the credentials of {owner} were rejected: {error}") from None
            raise


def _must_start_over(response: Any, checksum: str) -> bool:
    """The session of a resumable upload is gone, or the data was damaged on its way."""
    if response.status_code == 400:
        # Its reason is that of any bad request, but it quotes our checksum.
        return checksum in Refusal.of(response).message
    return response.status_code in (404, 410) and response.request.method == "PUT"
