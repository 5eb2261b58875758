"""The host's end of a launch: tokens arrive in mapped memory, each word tagged with its launch's id."""

from __future__ import annotations

import os
import time

from monokernel.errors import MonokernelError
from monokernel.kernel.structs import MAILBOX, Wait
from monokernel.limits import MAX_ROWS
from monokernel.runtime.cuda.driver import DriverError, Gpu
from monokernel.runtime.device import Detail

_STOP, _STUCK, _TOKENS = (
    MAILBOX.offset("stop") // 4,
    MAILBOX.offset("stuck") // 8,
    MAILBOX.offset("tokens") // 8,
)
#: Polls between two looks at the stream, since a kernel that faults writes no token.
_POLLS = 4096
#: After this many seconds a step is slow enough to sleep through.
_SPIN_SECONDS = 0.05


class Mailbox:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        view, self.address = gpu.allocate_mapped(MAILBOX.dtype.itemsize)
        self.words, self._flags = view.cast("Q"), view.cast("I")

    def request_stop(self, launch_id: int) -> None:
        self._flags[_STOP] = launch_id

    def wait(self, index: int, launch_id: int) -> int:
        """The word at `index`, once this launch has written it."""
        words, began = self.words, 0.0
        while True:
            for _ in range(_POLLS):
                if (word := words[index]) >> 33 == launch_id:
                    return word
                os.sched_yield()  # It releases the GIL.
            if self._is_idle() and words[index] >> 33 != launch_id:
                raise MonokernelError(
                    "The kernel ended without a result. Run `monokernel doctor` to check the GPU."
                )
            began = began or time.monotonic()
            if time.monotonic() - began > _SPIN_SECONDS:
                time.sleep(0.005)

    def _is_idle(self) -> bool:
        try:
            self.gpu.make_current()
            return self.gpu.is_idle()
        except DriverError as error:
            if not (stuck := self.words[_STUCK]):
                raise
            awaited = Wait(stuck & 0xFF).name.removeprefix("WAIT_").lower()
            raise DriverError(f"Block {stuck >> 32} gave up waiting ({awaited}). {error}") from error

    def close(self) -> None:
        """Call it before the memory is freed, so that a late access fails in Python."""
        self.words.release()
        self._flags.release()


class CudaBurst:
    def __init__(self, mailbox: Mailbox, launch_id: int, tokens_per_step: int) -> None:
        self._mailbox, self._id, self._tokens = mailbox, launch_id, tokens_per_step
        self._step = 0
        self._ended = False

    def read(self) -> list[int] | None:
        if self._ended:
            return None
        first, wait = _TOKENS + self._step * MAX_ROWS, self._mailbox.wait
        try:
            words = [wait(index, self._id) for index in range(first, first + (self._tokens or 1))]
        except MonokernelError:
            self._ended = True
            raise
        self._ended = bool(words[0] >> 32 & 1)
        self._step += 1
        return [(word + 1 & 0xFFFFFFFF) - 1 for word in words[: self._tokens]]

    def details(self) -> list[Detail] | None:
        return None

    def stop(self) -> None:
        if not self._ended:
            try:  # noqa: SIM105
                self._mailbox.request_stop(self._id)
            except ValueError:  # The device has been closed.
                pass

    def close(self) -> None:
        """The kernel may still be leaving when this returns. Later work on the stream waits for it."""
        self.stop()
        while self.read() is not None:
            pass
