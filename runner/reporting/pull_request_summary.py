"""What a pull request's check found, as Markdown for a comment. It holds counts and names, and no value from a row."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from runner.logs.masking import Mask
from runner.outcome import Ending
from runner.phrases import at_most, count, dollars, size, some
from runner.project.plan import NodeResult, display_name, is_failure, is_good, is_inlined, is_test
from runner.project.pull_request import Findings, TableChanges
from runner.reporting.status import RunStatus

MARKER = "<!-- dbt-runner ci -->"
# GitHub takes 65,536 characters, and a workflow may add some of its own.
_MOST_BYTES = 58_000
_MOST_NAME, _MOST_NAMES = 200, 20
_HEADS = "| Model | Why | Rows in production | Rows here | Added | Removed | Changed | Billed | In production |"
_OPENINGS = {"Not run": ["The check says nothing about these.", ""], "Rows": [_HEADS, "|---|---|" + "--:|" * 7]}


def summary(ending: Ending, status: RunStatus | None, findings: Findings, mask: Mask) -> str:
    return _Summary(status.nodes if status else {}, mask(findings), mask).text(ending, status)


@dataclass
class _Summary:
    _nodes: dict[str, NodeResult]
    _findings: Findings
    _mask: Mask

    def text(self, ending: Ending, status: RunStatus | None) -> str:
        verdict = "passed" if ending.outcome == "succeeded" else ending.outcome.replace("_", " ")
        head = [MARKER, f"## dbt check: {verdict}", "", *self._overview(ending, status)]
        skipped = sorted(self._findings.skipped.items())
        sections = {
            "Failures and warnings": list(self._failures()),
            "Columns": list(self._columns()),
            "Exposures affected": [f"- {self._code(name)}" for name in self._findings.exposures],
            "Not run": [f"- {self._code(name)}: {self._names(what)}" for name, what in skipped],
            "Rows": list(self._rows()),
        }
        titles = [title for title in sections if sections[title]]
        fitted, room = dict[str, list[str]](), _MOST_BYTES - _length(head)
        # The shortest first, so that what it leaves over goes to the others.
        for title in sorted(titles, key=lambda title: _length(sections[title])):
            start = ["", f"### {title}", "", *_OPENINGS.get(title, ())]
            fitted[title] = _fit(start, sections[title], room // (len(titles) - len(fitted)))
            room -= _length(fitted[title])
        return "\n".join([*head, *(line for title in titles for line in fitted[title])]) + "\n"

    def _overview(self, ending: Ending, status: RunStatus | None) -> Iterator[str]:
        findings, nodes = self._findings, self._nodes
        if ending.outcome != "succeeded":
            yield from (self._code(str(ending), most=2000), "")
        if not status:
            return
        if findings.is_clean_up:
            yield f"Dropped {count(len(findings.datasets), 'dataset')}."
        elif nodes:
            tables = sum(
                is_good(result) and not is_inlined(result) for node, result in nodes.items() if not is_test(node)
            )
            tests = sum(nodes[node]["status"] == "pass" for node in nodes if is_test(node))
            reused = f" {status.reused:,} of these stand from an earlier push." if status.reused else ""
            yield (
                f"Built {tables:,} of {count(len(findings.reasons), 'model')}, and "
                f"{tests:,} of {count(sum(map(is_test, nodes)), 'test')} passed.{reused}"
            )
            here, production = sum(map(_billed, nodes.values())), sum(findings.production_bytes.values())
            yield ""
            spent = at_most(any(result.get("bytes_billed_is_bound") for result in nodes.values())) + _cost(here)
            yield f"Their queries billed {spent}, against {_cost(production)} in production's last build of them."
            in_all = at_most(status.bytes_billed_is_bound) + _cost(status.bytes_billed)
            yield f"This run billed {in_all} in all, with the comparisons."
            yield from ("", f"The tables are in {self._names(findings.datasets)}.") if findings.datasets else ()
        elif ending.outcome == "succeeded":
            yield (
                "Nothing that can be checked differs from production."
                if findings.skipped
                else "Nothing differs from production."
            )

    def _failures(self) -> Iterator[str]:
        troubled = [node for node, result in self._nodes.items() if is_failure(result) or result["status"] == "warn"]
        for node in sorted(troubled, key=lambda node: not is_failure(self._nodes[node])):
            result, cause = self._nodes[node], self._findings.causes.get(node)
            detail = self._code(cause) if cause else "see the log"
            place = f" in {self._code(result['file'])}" if "file" in result else ""
            yield f"- **{result['status']}** {self._code(display_name(node))}{place}: {detail}"

    def _in_order(self) -> list[str]:
        reasons = self._findings.reasons
        return sorted(reasons, key=lambda node: (reasons[node] not in ("changed", "new"), display_name(node)))

    def _columns(self) -> Iterator[str]:
        for node in self._in_order():
            table = self._findings.tables.get(node, TableChanges())
            retyped = [f"{name}: {old} to {new}" for name, old, new in table.retyped_columns]
            kinds = {"added": table.added_columns, "removed": table.removed_columns, "retyped": retyped}
            if parts := [f"{kind} {self._names(names)}" for kind, names in kinds.items() if names]:
                yield f"- {self._code(display_name(node))}: {'; '.join(parts)}"

    def _rows(self) -> Iterator[str]:
        for node in self._in_order():
            result, table = self._nodes.get(node, NodeResult(status="skipped")), self._findings.tables.get(node)
            notes = [self._findings.reasons[node], *([] if is_good(result) else [result["status"]])]
            numbers: list[int | None] = [None] * 5
            if table:
                rows = table.rows
                numbers = [table.rows_before, table.rows_after]
                numbers += [rows.added, rows.removed, rows.changed] if rows else [None] * 3
                notes += [f"by {self._names(rows.key)}".replace("|", "\\|")] if rows else []
                notes += [f"{count(rows.repeated_keys, 'key')} repeated"] if rows and rows.repeated_keys else []
                notes += ["could not be compared"] if table.is_incomplete else []
            notes += ["part not run"] if set(self._findings.skipped.get(display_name(node), ())) - {"grants"} else []
            production = self._findings.production_bytes.get(node)
            cells = [self._code(display_name(node)).replace("|", "\\|"), ", ".join(notes)]
            cells += ["" if number is None else f"{number:,}" for number in numbers]
            cells.append(at_most(result.get("bytes_billed_is_bound")) + size(_billed(result)))
            cells.append("" if production is None else size(production))
            yield f"| {' | '.join(cells)} |"

    def _names(self, names: Sequence[str]) -> str:
        return some([self._code(name) for name in names], _MOST_NAMES)

    def _code(self, text: str, most: int = _MOST_NAME) -> str:
        """Within a code span nothing is markup, a link or a mention."""
        text = " ".join(self._mask(text).split())[:most]
        fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
        return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _billed(result: NodeResult) -> int:
    return result.get("bytes_billed", 0) + result.get("saved_bytes", 0)


def _cost(billed: int) -> str:
    # Two dollar signs would make a formula of what stands between them.
    return f"{size(billed)} ({dollars(billed)})".replace("$", "\\$").replace("<", "under ") if billed else "nothing"


def _length(lines: Sequence[str]) -> int:
    return sum(len(line.encode(errors="replace")) + 1 for line in lines)


def _fit(start: list[str], lines: list[str], room: int) -> list[str]:
    room -= _length(start) + 40
    for at, line in enumerate(lines):
        if (room := room - _length([line])) < 0:
            return [*start, *lines[:at], "", f"And {len(lines) - at:,} more."]
    return [*start, *lines]
