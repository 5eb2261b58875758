"""The command as a process of its own."""

import os
import select
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def start(*arguments, stdin=subprocess.DEVNULL, **environment):
    return subprocess.Popen(
        [sys.executable, "-m", "monokernel", *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | environment,
        stdin=stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        # A shell that runs the tests in the background has SIGINT ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


class Terminal:
    """The command on a pseudo-terminal, where Ctrl-C and the arrow keys work as for a person."""

    def __init__(self, *arguments):
        self._master, slave = os.openpty()
        self._unread = b""

        def take_the_terminal():
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            os.login_tty(slave)

        self.process = subprocess.Popen(
            [sys.executable, "-m", "monokernel", *map(str, arguments)],
            cwd=ROOT,
            env=os.environ | {"TERM": "xterm", "INPUTRC": os.devnull, "LC_ALL": "C.UTF-8"},
            preexec_fn=take_the_terminal,
        )
        os.close(slave)

    def type(self, keys):
        os.write(self._master, keys.encode())

    def until(self, text):
        """What the screen gets before `text`."""
        while text.encode() not in self._unread:
            assert select.select([self._master], [], [], 60)[0], self._unread
            self._unread += os.read(self._master, 4096)
        before, _, self._unread = self._unread.partition(text.encode())
        return before.decode(errors="replace")

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()
        os.close(self._master)
