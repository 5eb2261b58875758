"""A reply's times, as llama-server reports them."""

from __future__ import annotations

from monokernel.runtime.server.choice import Choice
from monokernel.runtime.server.job import Json


def timings(choice: Choice) -> Json:
    completion = choice.completion
    assert completion
    cached, times = completion.cached_tokens, completion.timings
    drafts = {"draft_n": completion.drafted, "draft_n_accepted": completion.accepted}
    return {
        "cache_n": cached,
        **_phase("prompt", completion.prompt_tokens - cached, times.prefill_s),
        **_phase("predicted", choice.tokens, times.decode_s),
        **(drafts if completion.drafted else {}),
    }


def _phase(name: str, tokens: int, seconds: float) -> Json:
    return {
        f"{name}_n": tokens,
        f"{name}_ms": seconds * 1000,
        f"{name}_per_token_ms": seconds * 1000 / tokens if tokens else 0.0,
        f"{name}_per_second": tokens / seconds if seconds else 0.0,
    }
