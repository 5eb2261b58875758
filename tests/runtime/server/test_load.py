"""The largest requests get their answers beside a stream that goes on. `load.py` times them."""

import pytest

from tests.runtime.server.load import REFUSED, SERVED, beside_a_stream, stand_in

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server():
    with stand_in() as clients:
        yield clients


@pytest.mark.parametrize("name", SERVED)
def test_a_large_request_is_served(server, name):
    assert beside_a_stream(server, *SERVED[name]).statuses == {200}


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_too_large_is_refused(server, name):
    assert beside_a_stream(server, *REFUSED[name]).statuses == {400}
