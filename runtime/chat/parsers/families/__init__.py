"""How models write their reasoning and their tool calls. Each file has the `FAMILIES` of one kind."""

from __future__ import annotations

import pkgutil
from functools import cache
from importlib import import_module

from monokernel.runtime.chat.parsers.forms import Family


@cache
def all_families() -> list[Family]:
    modules = (import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__))
    return [family for module in modules for family in module.FAMILIES]
