"""Creates a card's primary context on a thread, while a command is still importing and reading its model.

So it uses only the standard library. It reports no failure: `Gpu` makes the same calls, and explains them.
"""

from __future__ import annotations

import ctypes
import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from monokernel.cuda_packages import DRIVER_LIBRARY, OLDEST_CUDA

#: Not the threads themselves: after Ctrl-C has interrupted one `join`, the next returns at once.
_finishes: list[threading.Event] = []
_releases: list[Callable[[], int]] = []


@contextmanager
def early_context(device: str) -> Iterator[None]:
    """Holds the context of `device`, if that is a card, until `release` or the end of the block."""
    if found := re.fullmatch(r"auto|cuda(?::([0-9]{1,4}))?", device):
        # Or NumPy's import sets it, which is unsafe while the driver reads the environment.
        os.environ.setdefault("OPENBLAS_MAIN_FREE", "1")
        finished = threading.Event()
        threading.Thread(
            target=_retain, args=[int(found[1] or 0), finished], name="monokernel context"
        ).start()
        _finishes.append(finished)
    try:
        yield
    finally:
        release()


def wait() -> None:
    for finished in _finishes:
        finished.wait()


def release() -> None:
    """A context that has faulted is reset only when its last reference goes, so `Gpu` lets go of this one."""
    wait()
    while _releases:
        _releases.pop()()


def _retain(index: int, finished: threading.Event) -> None:
    with ExitStack() as at_end, suppress(OSError, AttributeError):
        at_end.callback(finished.set)
        look_up = partial(_function, ctypes.CDLL(DRIVER_LIBRARY))
        init = look_up("cuInit", ctypes.c_uint)
        get = look_up("cuDeviceGet", ctypes.c_void_p, ctypes.c_int)
        retain = look_up("cuDevicePrimaryCtxRetain", ctypes.c_void_p, ctypes.c_int)
        let_go = look_up("cuDevicePrimaryCtxRelease", ctypes.c_int)
        card, context = ctypes.c_int(), ctypes.c_void_p()
        if not (init(0) or get(ctypes.byref(card), index) or retain(ctypes.byref(context), card)):
            _releases.append(partial(let_go, card))


def _function(driver: ctypes.CDLL, name: str, *parameters: type) -> Callable[..., int]:
    """It releases the GIL while it runs."""
    address, version, flags = ctypes.c_void_p(), 1000 * OLDEST_CUDA, ctypes.c_uint64(0)
    status = driver.cuGetProcAddress_v2(name.encode(), ctypes.byref(address), version, flags, None)
    if status or not address.value:
        raise AttributeError(name)
    return ctypes.CFUNCTYPE(ctypes.c_int, *parameters)(address.value)
