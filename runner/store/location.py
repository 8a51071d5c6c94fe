"""Where a trigger or the store lives: a Cloud Storage path or a local one."""

import re
from dataclasses import dataclass
from pathlib import Path

_BUCKET_NAME = re.compile(r"[a-z0-9][a-z0-9._-]{1,220}[a-z0-9]")
_MOST_NAME_BYTES = 1024


@dataclass(frozen=True)
class Location:
    """`path` is an object name in `bucket`, or without a bucket an absolute path with forward slashes."""

    bucket: str | None
    path: str

    @classmethod
    def parse(cls, text: str) -> "Location":
        if "\n" in text or "\r" in text:
            raise ValueError("has more than one line. Give one location")
        if text.lower().startswith("gs://"):
            return cls._parse_cloud(text[len("gs://") :])
        if re.match(r"(?i)[a-z][a-z0-9+.-]+:/|gs:|gs//|gcs//", text):
            raise ValueError("is neither gs://BUCKET/NAME nor a local path. Write it in one of those forms")
        absolute = Path(text).expanduser().absolute()
        # The folder is resolved so that two spellings name one trigger; a final link is itself the trigger.
        if text.endswith(("/", "\\")):
            return cls(None, absolute.resolve().as_posix()).as_folder()
        return cls(None, (absolute.parent.resolve() / absolute.name).as_posix())

    @classmethod
    def _parse_cloud(cls, text: str) -> "Location":
        bucket, _, name = text.partition("/")
        if not _BUCKET_NAME.fullmatch(bucket):
            raise ValueError("has no valid bucket name. Write gs://BUCKET/NAME, with the bucket in lower case")
        if name.startswith("/") or "//" in name:
            raise ValueError("has a doubled slash, which an empty variable often leaves. Remove it")
        if len(name.encode(errors="replace")) > _MOST_NAME_BYTES:
            raise ValueError(f"has an object name over {_MOST_NAME_BYTES} bytes. Shorten it")
        return cls(bucket, name)

    def as_folder(self) -> "Location":
        return Location(self.bucket, self.path.removesuffix("/") + "/") if self.path else self

    def split(self) -> tuple["Location", str]:
        """The deepest folder without a wildcard, and the name or pattern inside it."""
        cut = self.path.partition("*")[0].rfind("/") + 1
        return Location(self.bucket, self.path[:cut]), self.path[cut:]

    def __str__(self) -> str:
        return f"gs://{self.bucket}/{self.path}" if self.bucket else self.path
