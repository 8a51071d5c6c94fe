"""The worker process, as the supervisor sees it."""

import contextlib
import os
import queue
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import IO

import msgspec

from runner.project.names import TRIGGERS_VARIABLE
from runner.protocol import Exited, FromWorker, LogLine, ToWorker, Verdict, decode, encode
from runner.settings import Settings
from runner.settings.options import OPTIONS

# -P keeps the working directory, which is the user's, off the import path.
_START = "import sys; sys.path.append(sys.argv.pop()); from runner.worker.main import main; main()"
_POSIX = os.name == "posix"


def _environment_for(settings: Settings) -> dict[str, str]:
    """dbt would read the runner's settings again, untidied, so it gets only their checked values."""
    is_a_variable = any(settings.env.get(name, "").strip() for name in OPTIONS["full_refresh"].variables)
    checked = {
        "project_dir": str(settings.project_dir),
        "profiles_dir": str(settings.profiles_dir),
        "target": settings.target,
        "full_refresh": "true" if settings.full_refresh and is_a_variable else None,
    }
    withheld = [option for option in OPTIONS.values() if option.secret or option.name in checked]
    names = {variable for option in withheld for variable in option.variables}
    env = {name: value for name, value in settings.env.items() if name not in names}
    env |= {OPTIONS[name].variable: value for name, value in checked.items() if value}
    return env | {TRIGGERS_VARIABLE: "[]", "PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1"}


class Worker:
    """Messages are JSON lines on its stdin and stdout. It moves whatever else is printed to stderr."""

    def __init__(self, settings: Settings) -> None:
        self.scratch = Path(tempfile.mkdtemp(prefix="dbt-runner-"))
        python = [sys.executable, "-P", "-W", "ignore:resource_tracker"]
        self._process = subprocess.Popen(
            [*python, "-c", _START, str(self.scratch), str(Path(__file__).parents[2])],
            env=_environment_for(settings),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            # Its own group: Ctrl-C reaches only the supervisor, and a kill reaches all that dbt started.
            start_new_session=True,
        )
        # Not a SimpleQueue, whose `get` forgets its timeout when a signal arrives late.
        self._inbox: queue.Queue[FromWorker] = queue.Queue()
        self._outbox: queue.SimpleQueue[ToWorker | None] = queue.SimpleQueue()
        self._printer = threading.Thread(target=self._read_prints, args=[self._process.stderr], daemon=True)
        self._printer.start()
        threading.Thread(target=self._read_messages, args=[self._process.stdout], daemon=True).start()
        threading.Thread(target=self._write_messages, args=[self._process.stdin], daemon=True).start()

    def send(self, message: ToWorker) -> None:
        self._outbox.put(message)

    def receive(self, timeout: float) -> FromWorker | None:
        try:
            return self._inbox.get(timeout=timeout)
        except queue.Empty:
            return None

    def give_file(self, name: str, data: bytes) -> str:
        """Put a file where the worker can read it, and give its path."""
        path = self.scratch / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        return str(path)

    def take_file(self, name: str) -> bytes | None:
        """It is removed, since a container's files are memory."""
        path = self.scratch / name
        if not path.is_file():
            return None
        data = path.read_bytes()
        path.unlink()
        return data

    def interrupt(self) -> None:
        # dbt cancels its queries on SIGINT, and simply dies on SIGTERM.
        self._process.send_signal(signal.SIGINT if _POSIX else signal.SIGTERM)

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL) if _POSIX else self._process.kill()

    def close(self) -> None:
        if self._process.returncode is None:
            self.kill()
        self._outbox.put(None)
        shutil.rmtree(self.scratch, ignore_errors=True)

    def _write_messages(self, pipe: IO[bytes]) -> None:
        with contextlib.suppress(OSError), pipe:
            while (message := self._outbox.get()) is not None:
                pipe.write(encode(message))
                pipe.flush()

    def _read_messages(self, pipe: IO[bytes]) -> None:
        with pipe:
            try:
                for line in pipe:
                    if line.endswith(b"\n"):  # A kill can cut the last one short.
                        self._inbox.put(decode(line, FromWorker))
            except (ValueError, msgspec.ValidationError) as error:
                self._inbox.put(Verdict("error", f"The worker sent a message that cannot be read: {error}"))
                self.kill()
        code = self._process.wait()
        # Whatever a Python model left running.
        self.kill()
        self._printer.join(1)
        self._inbox.put(Exited(code))

    def _read_prints(self, pipe: IO[bytes]) -> None:
        with pipe:
            for line in pipe:
                if text := line.decode(errors="replace").rstrip():
                    self._inbox.put(LogLine("INFO", text))
