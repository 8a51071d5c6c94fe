"""What the HTML pages share. None has a script or anything to load."""

import functools
from datetime import UTC, datetime
from pathlib import Path

import jinja2

from runner import phrases
from runner.project.plan import display_name, has_run, is_inlined, kind_of

_TONES = {
    "good": ("succeeded", "success", "pass"),
    "warn": ("warn", "stopped", "running", "running or killed", "held"),
    "none": ("idle", "busy", "skipped", "cancelled", "pending", "no-op"),
}
_KINDS = {"operation": "hook", "source": "source freshness"}


@functools.cache
def template(name: str) -> jinja2.Template:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    pages = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    pages.filters |= {
        "name": display_name,
        "kind": lambda node: _KINDS.get(kind_of(node), kind_of(node).replace("_", " ")),
        "duration": phrases.duration,
        "size": phrases.size,
        "count": phrases.count,
        "dollars": phrases.dollars,
        "at_most": phrases.at_most,
        "tone": lambda status: next((tone for tone, statuses in _TONES.items() if status in statuses), "bad"),
        "href": _href,
        "minute": _minute,
    }
    pages.tests |= {"run": has_run, "inlined": is_inlined}
    return pages.get_template(name)


def _href(link: str | None) -> str:
    """A stored link is an address in Cloud Storage or a local path. Anything else is not followed."""
    if link and link.startswith("https://storage.cloud.google.com/"):
        return link
    return Path(link).as_uri() if link and Path(link).is_absolute() else ""


def _minute(time: str | float) -> str:
    moment = datetime.fromisoformat(time) if isinstance(time, str) else datetime.fromtimestamp(time, UTC)
    return f"{moment:%Y-%m-%d %H:%M}"
