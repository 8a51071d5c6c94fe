"""The supervisor's side of the protocol, as far as every command needs it."""

from runner import protocol
from runner.logs import Log
from runner.outcome import Ending, Refused, RunError, WorkerKilled
from runner.protocol import Answer, AnyQuestion, News, Verdict
from runner.run.worker_process import Worker
from runner.state.ledger import Ledger


class Conversation:
    """A subclass takes the messages that its command brings, and leaves the rest to this."""

    def __init__(self, worker: Worker, ledger: Ledger, log: Log) -> None:
        self.worker = worker
        self.verdict: Verdict | None = None
        self.exit_code: int | None = None
        self._ledger = ledger
        self._log = log

    def hear(self, news: News) -> None:
        match news:
            case protocol.LogLine(severity, message, event):
                self._log.emit(severity, "dbt", message, **({"dbt_event": event} if event else {}))
            case protocol.Secrets():
                self._log.mask.add(news.values)
            case protocol.Verdict():
                self.verdict = news
            case protocol.Exited():
                self.exit_code = news.code
            case _:
                raise _out_of_place(news)

    def answer(self, question: AnyQuestion) -> None:
        self.worker.send(Answer(question.id, self.reply_to(question)))

    def reply_to(self, question: AnyQuestion) -> object:
        if not isinstance(question, protocol.WantRecords):
            raise _out_of_place(question)
        return self._ledger.read(question.keys)

    @property
    def trouble(self) -> Ending | None:
        """What went wrong, by the worker's verdict or, when it died without one, by its exit code."""
        verdict, code = self.verdict, self.exit_code or 0
        if verdict and verdict.trouble is None:
            return None
        if verdict and verdict.trouble != "out_of_memory":
            return (Refused if verdict.trouble == "refused" else RunError)(verdict.message)
        if verdict or code == -9:
            what = "ran out of memory" if verdict else "was killed by SIGKILL, as happens when it is out of memory"
            return WorkerKilled(
                f"dbt {what}. Raise the job's memory (gcloud run jobs update JOB --memory 2Gi), or lower --threads."
            )
        return (WorkerKilled if code < 0 else RunError)(f"dbt ended with code {code} before it had finished.")


def _out_of_place(message: protocol.Message) -> RunError:
    return RunError(f"The worker sent {type(message).__name__}, though it was not told to build.")
