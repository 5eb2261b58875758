"""What the host decides for wide prefill: tiles, attention's cut, and from what length to go wide."""

import pytest

from monokernel.jit.plan import make_plan
from monokernel.loader.model import load_model
from monokernel.runtime.backends.cuda import cuts
from monokernel.runtime.backends.cuda.wide_trials import Seconds, costs


@pytest.fixture(scope="module")
def plan():
    return make_plan(load_model("synthetic:qwen3-1.7b:Q4_K_M").outline, 90)


def test_a_full_pass_takes_large_tiles_and_a_turn_those_that_fill_more_sms(plan):
    assert cuts.tile_sizes(plan, 1024)[:4] == [256] * 4
    assert cuts.tile_sizes(plan, 128)[:4] == [128, 64, 256, 64]


def test_blocks_of_queries_come_longest_first(plan):
    """Two query heads share a KV head, so a block has 64 rows."""
    assert cuts.query_blocks(plan, [(0, 129), (1000, 3)]) == [(8, 1, 0), (2, 0, 256), (1, 0, 128), (1, 0, 0)]


@pytest.mark.parametrize(
    ("span", "cut"),
    [
        ((2048, 1024), (1, 8)),
        ((0, 128), (1, 8)),
        ((3072, 128), (8, 8)),
        ((32_000, 128), (33, 2)),
        ((10**6, 128), (1, 8)),
    ],
    ids=["a full pass", "a short context", "a turn", "in rounds", "too long for the buffer"],
)
def test_attention_is_spread_only_where_blocks_would_idle_and_its_partials_fit(plan, span, cut):
    assert cuts.attention_cut(plan, [block[0] for block in cuts.query_blocks(plan, [span])], room=1100) == cut


@pytest.mark.parametrize(("tile_us", "token_us", "least"), [(70, 0.25, 48), (20, 0.25, 16), (230, 3.5, 1025)])
def test_a_prompt_goes_wide_from_the_length_at_which_that_beats_steps(plan, tile_us, token_us, least):
    """With 28 layers, one tile takes 1.96, 0.56 or 6.4 ms, against 0.9 ms for each 16 tokens."""
    wide = costs(plan, Seconds(5e-4, 9e-4, tile_us * 1e-6, token_us * 1e-6), 1024)
    assert wide.least == least
    assert wide.layer_seconds + 64 * wide.token_seconds == pytest.approx(tile_us * 1e-6)
