"""Run templates in child processes, which start on first use and end with this one."""

from __future__ import annotations

import atexit
import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

#: Processor time for one rendering.
MAX_SECONDS = 3
MAX_MEMORY = 1 << 30
MAX_CHARACTERS = 16 << 20
#: Some templates take time with the square of the number of messages.
_BULK_BYTES, _BULK_MESSAGES = 1 << 20, 500

# Isolated mode keeps the working folder off the child's path. It is told where Jinja is instead.
_BOOT = (
    "import json, runpy, sys; sys.path += json.loads(sys.argv.pop(1)); "
    "runpy.run_path(sys.argv.pop(1), run_name='__main__')"
)


class TemplateError(Exception):
    """Its message completes the sentence "The chat template ..."."""


class RejectedError(TemplateError):
    """The template failed on this conversation, or refused it, and its process goes on."""


class _Worker:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """Start afresh. A forked process must not talk to its parent's child."""
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, request: bytes) -> dict[str, Any]:
        with self._lock:
            try:
                return self._exchange(request)
            except BaseException:  # Ctrl-C too: a late answer would be taken for the next one.
                self.stop()
                raise

    def start(self) -> None:
        """If that fails, the first request tries again and tells why."""
        with self._lock, suppress(OSError):
            self._process = self._process or _start()

    def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            process.kill()
            with suppress(OSError), process:
                pass  # Leaving the block closes the pipes and reaps the child.

    def _exchange(self, request: bytes) -> dict[str, Any]:
        try:
            if self._process is None or self._process.poll() is not None:
                self.stop()
                self._process = _start()
            process = self._process
            assert process.stdin and process.stdout
            process.stdin.write(request + b"\n")
            process.stdin.flush()
            if (line := process.stdout.readline()).endswith(b"\n"):
                answer: dict[str, Any] = json.loads(line)
                if len(text := process.stdout.read(answer["bytes"])) == answer["bytes"]:
                    return answer | {"text": text.decode(errors="surrogatepass")}
        except OSError as error:
            raise TemplateError(f"could not be run: {error}") from error
        if process.wait() == -signal.SIGPROF:
            raise TemplateError(f"ran past its time limit of {MAX_SECONDS} seconds")
        raise TemplateError(f"ended the process that renders it, with status {process.returncode}")


def _start() -> subprocess.Popen[bytes]:
    specs = filter(None, map(find_spec, ("jinja2", "markupsafe")))
    path = json.dumps([str(Path(spec.origin).parents[1]) for spec in specs if spec.origin])
    script = str(Path(__file__).with_name("template_worker.py"))
    limits = map(str, (MAX_SECONDS, MAX_MEMORY, MAX_CHARACTERS))
    return subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", _BOOT, path, script, *limits],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # Out of reach of the terminal's Ctrl-C.
    )


#: Long conversations have a process of their own, so that no short one waits behind them.
_worker, _bulk_worker = _Worker(), _Worker()
for _each in (_worker, _bulk_worker):
    atexit.register(_each.stop)
    os.register_at_fork(after_in_child=_each.forget)


def _run(source: str, variables: dict[str, Any] | None) -> dict[str, Any]:
    request = json.dumps({"source": source, "variables": variables}).encode()
    long = len(request) > _BULK_BYTES or len((variables or {}).get("messages", ())) > _BULK_MESSAGES
    answer = (_bulk_worker if long else _worker).ask(request)
    if "error" in answer:
        raise RejectedError(answer["error"])
    return answer


def start_early() -> None:
    """Let the process start beside the caller's other work."""
    _worker.start()


def variables_read(source: str) -> frozenset[str]:
    """Compile a template, and return the names that it takes from its caller."""
    return frozenset(_run(source, None)["names"])


def render(source: str, variables: dict[str, Any]) -> str:
    """Render a template with variables that JSON can hold."""
    return str(_run(source, variables)["text"])
