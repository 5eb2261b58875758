"""The APIs. Each public module lists its `ENDPOINTS`, and the app gives each a route."""

import pkgutil
from importlib import import_module

from monokernel.runtime.server.protocol import Protocol, Query

_NAMES = [module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")]
ENDPOINTS: list[type[Protocol] | type[Query]] = [
    endpoint for name in _NAMES for endpoint in import_module(f"{__name__}.{name}").ENDPOINTS
]
