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


@pytest.fixture(scope="session")
def quick_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(autouse=True)
def keep_out_of_the_users_cache(request, quick_cache, monkeypatch):
    """Quick tests share a cache of their own. Slow ones use the user's, where the real model is."""
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setenv("MONOKERNEL_CACHE", str(quick_cache))
