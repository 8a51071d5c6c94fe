"""Has a blind append add its rows once for each trigger, by what its record and its table say. Pure functions."""

from collections.abc import Container, Mapping

from msgspec.structs import replace

from runner.records import ANNOUNCED, CALLERS, Append, Appends, Tokens
from runner.warehouse.base import Description

# Each caller has two.
_MOST_CALLER_TOKENS = 1000
_MOST_ANNOUNCED = 500


def settle(appends: Appends, table: Description) -> Appends:
    """Bring the record in line with the table: what a statement left undecided, and rows that have gone since."""
    rows, latest = _rows(table), appends.latest
    if table.kind == "missing" or (rows == 0 and appends.rows):
        return Appends(rows=0)
    if latest and latest.state != "landed":
        has_landed = _has_landed(latest, table)
        if has_landed:
            return landed(appends, table)
        served = appends.served if has_landed is False else _with(appends.served, latest.tokens, is_sure=False)
        return Appends(served, rows, reads_triggers=appends.reads_triggers)
    if rows is None or appends.rows is None or rows >= appends.rows:
        return appends
    if latest and not latest.replaces and (rows, table.content) == (latest.rows_before, latest.content_before):
        gone = {token for tokens in latest.tokens.values() for token in tokens}
        kept = {
            origin: {t: sure for t, sure in each.items() if t not in gone} for origin, each in appends.served.items()
        }
        return Appends(kept, rows, reads_triggers=appends.reads_triggers)
    return Appends(_all_as(appends.served, is_sure=False), rows, reads_triggers=appends.reads_triggers)


def _has_landed(append: Append, table: Description) -> bool | None:
    """None when the stamps cannot say."""
    rows = _rows(table)
    if rows is None or append.rows_before is None:
        return None
    if append.replaces:
        return table.content != append.content_before
    if rows == append.rows_before:
        # A retention hook may have taken out as many rows as went in.
        return None if rows and append.state == "begun" and table.content != append.content_before else False
    # The table had not grown when the statement failed, so these rows may be anyone's.
    return True if rows > append.rows_before and append.state == "begun" else None


def begun(appends: Appends, tokens: Tokens, table: Description, replaces: bool) -> Appends:
    return replace(appends, latest=Append(tokens, "begun", _rows(table), table.content, replaces))


def landed(appends: Appends, table: Description) -> Appends:
    assert appends.latest
    earlier = appends.served
    if appends.latest.replaces:
        earlier = {} if appends.reads_triggers else _all_as(earlier, is_sure=True)
    served = _with(earlier, appends.latest.tokens)
    return replace(appends, served=served, rows=_rows(table), latest=replace(appends.latest, state="landed"))


def failed(appends: Appends, table: Description) -> Appends:
    """The node failed, which may have been after its rows went in."""
    assert appends.latest
    has_landed = table.kind != "missing" and _has_landed(appends.latest, table)
    if has_landed:
        return landed(appends, table)
    if has_landed is None and table.rows is not None:
        return settle(appends, table)
    return replace(appends, latest=replace(appends.latest, state="failed"))


def taken_as_served(appends: Appends, tokens: Tokens, is_sure: bool = True) -> Appends:
    return replace(appends, served=_with(appends.served, tokens, is_sure))


def unserved(triggers: Mapping[str, list[str]], served: Container[str]) -> list[str]:
    return [uri for uri, tokens in triggers.items() if not all(token in served for token in tokens)]


def without_consumed(appends: Appends, pending: Tokens) -> Appends:
    """An upload that is no longer pending never comes back. An earlier job's request may, until its retries end."""
    served = dict(appends.served)
    for origin in pending.keys() & served.keys() - {CALLERS}:
        announced = [token for token in served[origin] if token.startswith(ANNOUNCED)][-_MOST_ANNOUNCED:]
        kept = {*announced, *pending[origin]}
        served[origin] = {token: is_sure for token, is_sure in served[origin].items() if token in kept}
    return replace(appends, served=served)


def _with(served: dict[str, dict[str, bool]], tokens: Tokens, is_sure: bool = True) -> dict[str, dict[str, bool]]:
    merged = served | {origin: served.get(origin, {}) | dict.fromkeys(new, is_sure) for origin, new in tokens.items()}
    return merged | {CALLERS: dict(list(merged.get(CALLERS, {}).items())[-_MOST_CALLER_TOKENS:])}


def _all_as(served: dict[str, dict[str, bool]], is_sure: bool) -> dict[str, dict[str, bool]]:
    return {origin: dict.fromkeys(tokens, is_sure) for origin, tokens in served.items()}


def _rows(table: Description) -> int | None:
    return 0 if table.kind == "missing" else table.rows
