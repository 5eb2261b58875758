"""How long an engine takes to open, and how much of that is the first-use check."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

from monokernel.bench.subject import Subject
from monokernel.errors import MonokernelError
from monokernel.runtime.backends.cuda import card, verdicts
from monokernel.runtime.engine import Engine


def measure(subject: Subject) -> Iterator[dict[str, Any]]:
    """The context, the weights on the host and the tokenizer are there before the clock starts."""
    gpu, model, s = subject.gpu, subject.model, subject.settings
    _ = model.weights, model.tokenizer

    def open_engine() -> float:
        began = perf_counter()
        with Engine(model, device="cuda", max_batch=1, max_context=s.contexts[0], prefill=s.prefill):
            seconds = perf_counter() - began
        for _, failure in verdicts.Verdicts(card.identity(gpu)).failures():
            raise MonokernelError(f"The kernel's fast forms failed their first-use check. {failure}")
        if not verdicts.folder().exists():
            raise MonokernelError("The first-use check left no verdict. Run `monokernel doctor`.")
        return seconds

    with _empty_cache():
        yield {"cached": "nothing", "seconds": open_engine()}
        checking, checked = [], []
        for _ in range(s.repeats):
            shutil.rmtree(verdicts.folder())
            checking.append(open_engine())
            checked.append(open_engine())
        yield {"cached": "kernels", "seconds": median(checking), "runs_s": checking}
        yield {"cached": "kernels and verdict", "seconds": median(checked), "runs_s": checked}


@contextmanager
def _empty_cache() -> Iterator[None]:
    before = os.environ.get("MONOKERNEL_CACHE")
    with TemporaryDirectory(prefix="monokernel-") as folder:
        os.environ["MONOKERNEL_CACHE"] = folder
        try:
            yield
        finally:
            if before is None:
                del os.environ["MONOKERNEL_CACHE"]
            else:
                os.environ["MONOKERNEL_CACHE"] = before
