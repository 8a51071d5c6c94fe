"""What an alert says, in the shape that its webhook takes."""

import re
from dataclasses import asdict, dataclass
from urllib.parse import urlsplit

from runner.phrases import some
from runner.project.plan import display_name

# With everything escaped, the text stays under Slack's 4,000 characters and Google Chat's 32,000 bytes.
_MOST_JOB, _MOST_MESSAGE, _MOST_NAMES, _MOST_ERROR = 150, 700, 500, 1200
_MOST_NODES_LISTED = 50
_DISCORD = re.compile(r"(\w+\.)?discord(app)?\.com")
_TEAMS = re.compile(r".+\.(logic\.azure\.(com|us)|powerplatform\.com|powerautomate\.com|webhook\.office\.com)")
_EVENTS = {"warnings": "succeeded with warnings", "held": "is held", "refused": "was refused", "error": "hit an error"}


@dataclass(frozen=True)
class Alert:
    # An outcome, `recovered` or `warnings`.
    event: str
    job: str
    run_id: str
    outcome: str
    message: str
    # The nodes that failed, or for `warnings` those that warned.
    nodes: list[str]
    first_error: str | None
    logs: str | None
    report: str | None

    @property
    def happened(self) -> str:
        return _EVENTS.get(self.event, self.event.replace("_", " "))

    @property
    def links(self) -> dict[str, str]:
        return {label: link for label, link in (("Logs", self.logs), ("Report", self.report)) if link}


def payload_for(url: str, alert: Alert) -> dict[str, object]:
    address = urlsplit(url)
    host = address.hostname or ""
    if host == "chat.googleapis.com":
        # Chat documents no escaping, so the brackets of its mentions are replaced by look-alikes.
        return {"text": _text(alert, {"<": "\u2039", ">": "\u203a"})}
    # Under /slack, Discord takes Slack's format.
    if _DISCORD.fullmatch(host) and not address.path.endswith("/slack"):
        return _discord_message(alert)
    text = _text(alert, {"&": "&amp;", "<": "&lt;", ">": "&gt;"})
    if host in ("hooks.slack.com", "hooks.slack-gov.com"):
        return {"text": text, "unfurl_links": False}
    fields: dict[str, object] = {
        "text": text,
        **asdict(alert),
        "job": alert.job[:_MOST_JOB],
        "message": alert.message[:_MOST_MESSAGE],
        "nodes": [node[:250] for node in alert.nodes[:_MOST_NODES_LISTED]],
        "node_count": len(alert.nodes),
        "first_error": alert.first_error and alert.first_error[:_MOST_ERROR],
    }
    if _TEAMS.fullmatch(host):
        # The same hosts serve flows that read the fields. Teams takes 28 KB, so the longest of them give way.
        return fields | {"nodes": [node[:100] for node in alert.nodes[:10]], **_teams_message(alert)}
    return fields


def _inert(text: str, most: int, escapes: dict[str, str]) -> str:
    """A backtick would end the code block, and some chat tools ping on a bare @channel."""
    table = {ord(mark): safe for mark, safe in {**escapes, "`": "'", "@": "@\u200b"}.items()}
    escaped = text[: most + 1].translate(table)
    return escaped if len(escaped) <= most else re.sub(r"&\w*$", "", escaped[:most]) + "\u2026"


def _details(alert: Alert, escapes: dict[str, str]) -> str:
    details = [_inert(alert.message, _MOST_MESSAGE, escapes)]
    if alert.nodes:
        details.append("Nodes: " + _inert(some([display_name(node) for node in alert.nodes], 10), _MOST_NAMES, escapes))
    if alert.first_error:
        details.append("\n" + _inert(alert.first_error, _MOST_ERROR, escapes))
    return "\n".join(details)


def _text(alert: Alert, escapes: dict[str, str]) -> str:
    links = [f"Run {_inert(alert.run_id, _MOST_JOB, escapes)}"]
    for label, link in alert.links.items():
        links.append(f"<{link}|{label}>" if link.startswith("https://") else f"{label}: {_inert(link, 300, escapes)}")
    title = f"*dbt-runner: {_inert(alert.job, _MOST_JOB, escapes)} {alert.happened}*"
    return "\n".join([title, f"```{_details(alert, escapes)}```", " \u00b7 ".join(links)])


def _discord_message(alert: Alert) -> dict[str, object]:
    """The details go in an embed, which takes 4,096 characters where the content takes 2,000."""

    def code(text: str, most: int) -> str:
        return "`" + _inert(text, most, {"\n": " "}) + "`"

    links = [f"Run {code(alert.run_id, _MOST_JOB)}"]
    for label, link in alert.links.items():
        links.append(f"[{label}](<{link}>)" if link.startswith("https://") else f"{label}: {code(link, 300)}")
    return {
        "content": f"**dbt-runner:** {code(alert.job, _MOST_JOB)} {alert.happened}",
        "embeds": [{"description": f"```\n{_details(alert, {})}```\n" + " \u00b7 ".join(links)}],
        "allowed_mentions": {"parse": []},
    }


def _teams_message(alert: Alert) -> dict[str, object]:
    def block(text: str, **style: str) -> dict[str, object]:
        """A TextRun, unlike a TextBlock, is not read as Markdown."""
        return {"type": "RichTextBlock", "inlines": [{"type": "TextRun", "text": text, **style}]}

    card = {
        "type": "AdaptiveCard",
        "version": "1.2",
        "body": [
            block(f"dbt-runner: {_inert(alert.job, _MOST_JOB, {})} {alert.happened}", weight="Bolder"),
            block(_details(alert, {}), fontType="Monospace"),
            block(f"Run {_inert(alert.run_id, _MOST_JOB, {})}"),
        ],
        "actions": [
            {"type": "Action.OpenUrl", "title": label, "url": link}
            for label, link in alert.links.items()
            if link.startswith("https://")
        ],
    }
    attachment = {"contentType": "application/vnd.microsoft.card.adaptive", "content": card}
    return {"type": "message", "attachments": [attachment]}
