import os

import pytest
from hypothesis import HealthCheck, settings

from tests.models import tiny_gguf

# Property tests are seeded, and speed is for the benchmarks to judge.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The path of a two-layer qwen3 with random weights, whose first 256 tokens are the bytes.

    Its head is separate, because with a tied one greedy decoding repeats a single token.
    """
    return str(tiny_gguf(tmp_path_factory.mktemp("tiny") / "tiny.gguf", tied=False))


def pytest_configure(config):
    """Keep out of the user's cache, but keep compiled kernels and the converted model between runs."""
    os.environ.setdefault("MONOKERNEL_CACHE", str(config.rootpath / ".pytest_cache" / "monokernel"))
