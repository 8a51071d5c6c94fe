"""Which requests a model's rows are in its table for, by its receipts and by the warehouse. Pure functions."""

from collections.abc import Callable, Container, Mapping

from msgspec.structs import replace

from runner.records import ANNOUNCED, CALLERS, MARKERS, Appends, Receipt, Tokens, trigger_token
from runner.warehouse.base import Description

# Each caller has two.
_MOST_CALLER_TOKENS = 1000
_MOST_ANNOUNCED = 500


def settle(appends: Appends, table: Description, has_landed: Callable[[Receipt], bool | None]) -> Appends:
    """Bring the record in line with the warehouse: how an open receipt ended, and rows that have gone since."""
    rows, latest = rows_of(table), appends.latest
    if rows == 0:
        return Appends(rows=0)
    if latest and latest.state in ("begun", "replied", "committed"):
        outcome = latest.rows_affected != 0 and (
            (latest.state != "begun" or has_landed(latest)) if latest.job else _by_stamp(latest, table)
        )
        if outcome:
            return replace(landed(appends), rows=rows)
        if outcome is None:
            # It stays open, since the warehouse may yet tell.
            return taken_as_served(appends, latest.tokens, is_sure=False)
        return replace(_without_latest(appends), rows=rows)
    if rows is None or appends.rows is None or rows >= appends.rows:
        return appends
    if latest and not latest.replaces and (rows, table.content) == (latest.rows_before, latest.content_before):
        return replace(_without_latest(appends), rows=rows)
    return replace(appends, served=_all_as(appends.served, is_sure=False), rows=rows, latest=None)


def _by_stamp(receipt: Receipt, table: Description) -> bool | None:
    """A table that has changed is no evidence unless the statement was committed, since anyone may have changed it."""
    if not (table.content and receipt.content_before):
        return None
    if table.content == receipt.content_before:
        return False
    return True if receipt.state == "committed" else None


def _without_latest(appends: Appends) -> Appends:
    """A refresh that did not land has left the earlier rows, and what they serve."""
    assert appends.latest
    gone = {token for tokens in appends.latest.tokens.values() for token in tokens}
    kept = {origin: {t: sure for t, sure in each.items() if t not in gone} for origin, each in appends.served.items()}
    return replace(appends, served=appends.served if appends.latest.replaces else kept, latest=None)


def landed(appends: Appends) -> Appends:
    assert appends.latest
    earlier = appends.served
    if appends.latest.replaces:
        earlier = {} if appends.reads_triggers else _all_as(earlier, is_sure=True)
    return replace(
        appends, served=_with(earlier, appends.latest.tokens), latest=replace(appends.latest, state="landed")
    )


def taken_as_served(appends: Appends, tokens: Tokens, is_sure: bool = True) -> Appends:
    return replace(appends, served=_with(appends.served, tokens, is_sure))


def by_marker(triggers: Tokens) -> dict[str, str]:
    """The earlier jobs' requests, each by a token for it and its marker. Two markers may have it for two jobs."""
    announced = ((uri, token) for uri, tokens in triggers.items() for token in tokens if token.startswith(ANNOUNCED))
    return {trigger_token(uri, token): token for uri, token in announced}


def under_origin(appends: Appends, origin: str, triggers: Tokens) -> Appends:
    """A marker that was served stays so when the trigger that matches it is spelled otherwise."""
    others = [tokens for key, tokens in appends.served.items() if key not in (CALLERS, origin)]
    if not others:
        return appends
    uploads = {token: token for tokens in triggers.values() for token in tokens if not token.startswith(ANNOUNCED)}
    known = {
        token: each[key] for key, token in (uploads | by_marker(triggers)).items() for each in others if key in each
    }
    return (
        replace(appends, served=appends.served | {origin: known | appends.served.get(origin, {})}) if known else appends
    )


def unserved(triggers: Mapping[str, list[str]], served: Container[str]) -> list[str]:
    return [uri for uri, tokens in triggers.items() if not all(token in served for token in tokens)]


def without_consumed(appends: Appends, pending: Tokens) -> Appends:
    """An upload that is no longer pending never comes back. An earlier job's request may, until its retries end."""
    served = dict(appends.served)
    for origin in pending.keys() & served.keys() - {CALLERS}:
        announced = [token for token in served[origin] if token.startswith(ANNOUNCED)][-_MOST_ANNOUNCED:]
        kept = {*announced, *pending[origin]}
        served[origin] = {token: is_sure for token, is_sure in served[origin].items() if token in kept}
    variables = {caller: read for caller, read in appends.variables.items() if caller in served.get(CALLERS, ())}
    return replace(appends, served=served, variables=variables)


def _with(served: dict[str, dict[str, bool]], tokens: Tokens, is_sure: bool = True) -> dict[str, dict[str, bool]]:
    merged = served | {origin: served.get(origin, {}) | dict.fromkeys(new, is_sure) for origin, new in tokens.items()}
    # Nothing shows when these are gone for good.
    endless = {CALLERS} | (merged.keys() & {MARKERS})
    return merged | {key: dict(list(merged.get(key, {}).items())[-_MOST_CALLER_TOKENS:]) for key in endless}


def _all_as(served: dict[str, dict[str, bool]], is_sure: bool) -> dict[str, dict[str, bool]]:
    return {origin: dict.fromkeys(tokens, is_sure) for origin, tokens in served.items()}


def rows_of(table: Description) -> int | None:
    return 0 if table.kind == "missing" else table.rows
