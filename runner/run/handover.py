"""Which of the next triggers a good build writes. Each makes the next job build again, so none is written idly."""

from runner.logs import Log
from runner.phrases import some
from runner.project.plan import has_run, kind_of
from runner.reporting.record import RunRecord
from runner.run.services import Services
from runner.settings import Settings
from runner.state.attempts import Attempts

_WRITERS = ("model", "seed", "snapshot", "function")


def hand_over(
    settings: Settings, services: Services, record: RunRecord, attempts: Attempts, tokens: list[str], log: Log
) -> None:
    markers = settings.next_triggers or settings.next_left_alone
    if settings.next_left_alone or (record.plan and record.plan.is_sampled):
        why = settings.override if settings.next_left_alone else "This run built no real data"
        log.warning("trigger", f"{why}, so it does not write {some([str(each) for each in markers])}.")
        return
    has_news = any(kind_of(node) in _WRITERS and has_run(result) for node, result in record.nodes.items())
    for marker in markers:
        if has_news or not attempts.was_announced(str(marker)):
            services.next_trigger(marker).write(tokens)
            log.info("trigger", f"Wrote {marker} for the next job.", next_trigger=str(marker))
        else:
            log.info("trigger", f"This request has already written {marker}, and has built nothing since.")
        attempts.note_announced(str(marker))
    attempts.flush()
