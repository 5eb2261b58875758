"""python -m tests.gpu.trained SETTINGS: checks a model's greedy reply against the reference."""

from __future__ import annotations

import os
import sys
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from monokernel import Engine, MonokernelError, SamplingParams
from monokernel.bench.settings import Settings
from monokernel.bench.store import save
from monokernel.bench.subject import Subject
from tests.device.drive import TOLERANCE, reference_logits, worst_error

QUESTION = "What is the capital of France?"
#: Rounding may decide between two tokens whose logits in the reference are this close.
NEAR_TIE = 0.1


def measure(subject: Subject) -> dict[str, Any]:
    model, length = subject.model, subject.settings.steps
    if model.has_template:
        prompt = model.template.encode([{"role": "user", "content": QUESTION}])
    else:
        prompt = model.tokenizer.encode_prompt(QUESTION)
    # As a user's, this engine goes through the first-use check, and may run other forms than the default.
    with Engine(model, device="cuda", max_batch=1, max_context=len(prompt) + length) as engine:
        tuning = asdict(engine._device.plan.tuning)
        params = SamplingParams(temperature=0, repeat_penalty=1, max_tokens=length)
        reply = engine.generate(prompt, params).result()
        if not reply.token_ids:
            raise MonokernelError(
                f"{model.name} gave an empty reply. Name a model that can answer a question."
            )
        tokens = [*prompt, *reply.token_ids[:-1]]
        ours = engine.logits(tokens)
        expected = reference_logits(engine._device, model.weights, tokens)
    return {"question": QUESTION, "text": reply.text, "tuning": tuning} | check(
        ours, expected, reply.token_ids
    )


def check(ours: NDArray[np.float32], expected: NDArray[np.float32], reply: list[int]) -> dict[str, Any]:
    """The logits are those of every position, and the last ones chose `reply`."""
    error, first = worst_error(ours, expected), len(ours) - len(reply)
    shortfalls = expected[first:].max(axis=1) - expected[first:][range(len(reply)), reply]
    row = {
        "positions": len(ours),
        "worst_error": error,
        "reply_tokens": len(reply),
        "same_as_reference": int((shortfalls == 0).sum()),
    }
    if not error < TOLERANCE:
        row["problem"] = f"The logits differ from the reference's by {error:.1e}, and may by {TOLERANCE:.0e}."
    elif ours[first:].argmax(axis=1).tolist() != list(reply):
        row["problem"] = "The greedy reply is not the one that the kernel's own logits give."
    elif shortfalls.max() > NEAR_TIE:
        row["problem"] = f"The reference would not have chosen token {shortfalls.argmax()} of the reply."
    return row


def main(settings: Settings, folder: Path) -> None:
    with closing(Subject(settings)) as subject:
        row = measure(subject)
        facts = subject.describe() | {"tuning": row.pop("tuning")}
    status = f"failed: {row['problem']}" if "problem" in row else "ok"
    save(folder, "trained", {"status": status, **facts, "rows": [row]})
    print(f"{facts['model']} on the {facts['card']} answers: {row['text']!r}")
    print(f"The reference chooses {row['same_as_reference']} of those {row['reply_tokens']} tokens.")
    print(f"The logits' worst relative error is {row['worst_error']:.1e} over {row['positions']} positions.")
    if "problem" in row:
        raise MonokernelError(f"{row['problem']} Run `monokernel doctor`.")


if __name__ == "__main__":
    try:
        main(Settings.from_json(sys.argv[1]), Path(os.environ["MONOKERNEL_RESULTS"]))
    except MonokernelError as error:
        sys.exit(f"Error: {error}")
