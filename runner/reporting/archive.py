"""The files that a run leaves beside its status: its plan, dbt's artifacts and the report."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterable, Mapping

import msgspec

from runner.logs.masking import Mask
from runner.outcome import RunError
from runner.project.pull_request import Findings
from runner.reporting.record import RunRecord
from runner.reporting.status import DOCS_PAGE, PLAN, REPORT, run_file
from runner.store import Store
from runner.store.base import ABSENT, Conflict, Entry
from runner.store.documents import load, save

_FINDINGS = "findings.json"
_DATA_PLACE = re.compile(rb'"(MANIFEST|CATALOG)\.JSON INLINE DATA"')


class TriggerCopy(msgspec.Struct):
    uri: str
    generation: str
    # It is stored in base64.
    content: bytes | None


class TriggerCopies(msgspec.Struct):
    triggers: list[TriggerCopy]


class Archive:
    def __init__(self, store: Store, run_id: str, mask: Mask) -> None:
        self._store = store
        self._run_id = run_id
        self._mask = mask
        self._artifacts: dict[str, bytes] = {}
        self.findings = Findings()
        self._findings_generation = ABSENT

    def earlier_findings(self) -> Findings:
        """Those of a pull request's last check that compared any table."""
        found = load(self._store, _FINDINGS, Findings)
        self._findings_generation = found.generation
        return found.body or Findings()

    def keep_triggers(self, request: str, contents: Mapping[Entry, bytes | None], uri: Callable[[Entry], str]) -> None:
        copies = [
            TriggerCopy(self._mask(uri(entry)), entry.generation, content and self._mask.in_bytes(content))
            for entry, content in contents.items()
        ]
        self._keep(f"triggers/{request}.json", TriggerCopies(copies))

    def add_artifacts(self, files: Mapping[str, bytes]) -> None:
        """dbt's own files, by name. They are stored at the end, with the report."""
        self._artifacts = {name: self._mask.in_json(data) for name, data in files.items()}

    def keep_docs(self, parts: Iterable[bytes], check_turn: Callable[[], None]) -> None:
        """`check_turn` fails if a later run may have begun. One that begins after it has the newer page."""
        index, manifest, catalog = parts
        generation = self._store.generation_of(DOCS_PAGE)
        check_turn()
        with contextlib.suppress(Conflict):
            self._store.write(DOCS_PAGE, _docs_page(index, manifest, catalog, self._mask), generation)

    def finish(self, record: RunRecord) -> None:
        # Imported here, since an idle run has no report.
        from runner.reporting.pages import render_report
        from runner.reporting.trends import Trends

        plan, status = self._mask(record.plan), record.status()
        assert plan

        def keep_report() -> None:
            trends = Trends(self._store, status)
            self._put(REPORT, render_report(status, plan.parents, trends.usual()).encode(errors="replace"))
            trends.add_this_run()

        steps: list[Callable[[], None]] = [keep_report, lambda: self._keep(PLAN, plan)]
        steps += [functools.partial(self._put, name, data) for name, data in self._artifacts.items()]
        if self.findings.tables:
            steps.append(self._keep_findings)
        self._store.clock.each(lambda step: step(), steps)

    def _keep(self, name: str, document: object) -> None:
        save(self._store, run_file(self._run_id, name), document, None)

    def _keep_findings(self) -> None:
        with contextlib.suppress(Conflict):
            save(self._store, _FINDINGS, self._mask(self.findings), self._findings_generation)

    def _put(self, name: str, data: bytes) -> None:
        self._store.write(run_file(self._run_id, name), data, None)


def _docs_page(index: bytes, manifest: bytes, catalog: bytes, mask: Mask) -> bytes:
    """dbt's docs as one page, which needs no server."""
    # The data stands in a script, which `</script>` in a model's SQL or description would end.
    data = {b"MANIFEST": manifest, b"CATALOG": catalog}
    page, places = _DATA_PLACE.subn(lambda place: mask.in_json(data[place[1]]).replace(b"<", b"\\u003c"), index)
    if places != len(data):
        raise RunError("This version of dbt's docs page has no place for its data.")
    return page
