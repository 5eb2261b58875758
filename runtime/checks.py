"""Checks of the caller's arguments, with messages that name the argument and what it may be."""

from __future__ import annotations

import reprlib
from numbers import Integral, Real

from monokernel.errors import MonokernelError


def integer(name: str, value: object, low: int, high: int | None = None) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool):
        number = int(value)
        if low <= number and (high is None or number <= high):
            return number
    allowed = f"of at least {low:,}" if high is None else f"from {low:,} to {high:,}"
    raise MonokernelError(f"{name} must be an integer {allowed}, not {reprlib.repr(value)}.")


def number(name: str, value: object, low: float, high: float) -> float:
    if isinstance(value, Real) and not isinstance(value, bool) and value <= high and not value < low:
        return float(value)
    raise MonokernelError(f"{name} must be a number from {low:,} to {high:,}, not {reprlib.repr(value)}.")


def flag(name: str, value: object) -> bool:
    if isinstance(value, bool):
        return value
    raise MonokernelError(f"{name} must be True or False, not {reprlib.repr(value)}.")


def choice(name: str, value: object, *allowed: str) -> str:
    if isinstance(value, str) and value in allowed:
        return value
    raise MonokernelError(f"{name} must be {' or '.join(map(repr, allowed))}, not {reprlib.repr(value)}.")
