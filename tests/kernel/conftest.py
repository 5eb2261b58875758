"""These tests need no GPU. Those that run the kernel start the emulator themselves."""

from tests.device.conftest import quick_cache  # noqa: F401 (the builds are shared with tests/device)
