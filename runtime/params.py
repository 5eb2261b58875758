"""How a caller asks for tokens to be sampled, and how that becomes what a device is told."""

from __future__ import annotations

import reprlib
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from monokernel.errors import MonokernelError
from monokernel.runtime import checks
from monokernel.runtime.device import Sampling

#: For what neither the caller nor the model's file sets. They are llama.cpp's defaults too.
DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}

# Within these bounds logit / temperature stays far from the limits of float32.
_COLDEST, _HOTTEST = 1e-6, 1_000_000


@dataclass(frozen=True, slots=True, kw_only=True)
class SamplingParams:
    """Sampling and stopping. Filters run in the order temperature, top-k, top-p, min-p.

    A filter left as None takes its value from the model's file, or else from DEFAULTS.
    """

    #: 0 is greedy.
    temperature: float | None = None
    #: 0 keeps every token.
    top_k: int | None = None
    #: 1 keeps every token.
    top_p: float | None = None
    #: 0 keeps every token.
    min_p: float | None = None
    #: None draws a new seed for each request.
    seed: int | None = None
    #: None generates until an end token, a stop string or the end of the context.
    max_tokens: int | None = None
    #: Strings that end the reply and are left out of it.
    stop: str | Sequence[str] | None = ()
    #: Keep going after an end token.
    ignore_eos: bool = False
    #: The penalties are accepted only at these values, which switch them off.
    repeat_penalty: float | None = 1.0
    presence_penalty: float | None = 0.0
    frequency_penalty: float | None = 0.0

    def __post_init__(self) -> None:
        for name, top in (("temperature", _HOTTEST), ("top_p", 1), ("min_p", 1)):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, checks.number(name, value, 0, top))
        for name, high in (("top_k", None), ("seed", 2**64 - 1), ("max_tokens", None)):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, checks.integer(name, value, 0, high))
        for name, off in (("repeat_penalty", 1.0), ("presence_penalty", 0.0), ("frequency_penalty", 0.0)):
            if (value := getattr(self, name)) is not None:
                checks.only(name, value, off)
        if not isinstance(self.ignore_eos, bool):
            raise MonokernelError(f"ignore_eos must be True or False, not {reprlib.repr(self.ignore_eos)}.")
        stop = () if self.stop is None else (self.stop,) if isinstance(self.stop, str) else self.stop
        if not isinstance(stop, Sequence) or not all(isinstance(text, str) and text for text in stop):
            raise MonokernelError(
                f"stop must be a string or a list of strings, none empty, not {reprlib.repr(self.stop)}."
            )
        object.__setattr__(self, "stop", tuple(stop))


def resolve(params: SamplingParams, model_defaults: Mapping[str, float], vocab: int) -> Sampling:
    """Fill in what `params` leaves unset."""

    def setting(name: str) -> float:
        value: float | None = getattr(params, name)
        return model_defaults.get(name, DEFAULTS[name]) if value is None else value

    temperature, top_k = setting("temperature"), int(setting("top_k"))
    return Sampling(
        temperature=min(temperature, _HOTTEST) if temperature >= _COLDEST else 0.0,
        top_k=top_k if 0 < top_k < vocab else 0,
        top_p=setting("top_p"),
        min_p=setting("min_p"),
        seed=secrets.randbits(64) if params.seed is None else params.seed,
        stops_at_end=not params.ignore_eos,
    )
