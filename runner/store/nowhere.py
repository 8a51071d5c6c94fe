"""Stands in for the store of a run that has none: it takes every write, and remembers nothing."""

from runner.store.base import Page, Stored
from runner.store.location import Location


class Nowhere:
    location = Location(None, "")
    write_interval = 0.0

    def read(self, name: str) -> Stored | None:
        return None

    def write(self, name: str, data: bytes, if_generation: str | None) -> str:
        return "1"

    def delete(self, name: str, if_generation: str) -> None:
        pass

    def page(self, prefix: str, token: str | None, size: int, recursive: bool) -> Page:
        return Page([])
