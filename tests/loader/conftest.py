import pytest

from tests.models import tiny_gguf


@pytest.fixture(autouse=True)
def own_cache(request, tmp_path, monkeypatch):
    """Quick tests get an empty cache. Slow ones share the user's, where the real model is."""
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setenv("MONOKERNEL_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return tiny_gguf(tmp_path_factory.mktemp("tiny") / "tiny.gguf")
