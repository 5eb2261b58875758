import pytest

from monokernel import SamplingParams
from monokernel.bench import serve


@pytest.mark.slow
def test_the_server_benchmark_times_each_figure_both_ways():
    figures = serve.measure(repeats=2, tokens=200)
    assert [len(values) for values in figures.values()] == [2] * 4
    assert all(0 < rate <= 1 / 150e-6 for rate in figures["tokens/s, steps of 150 µs"])


@pytest.mark.slow
def test_a_turn_is_timed_in_a_session_and_with_its_history_sent_again_both_ways():
    figures = serve.measure_turns(serve.Host(), repeats=1, histories=[500, 2000])
    assert list(figures) == ["ms for a turn after 500 tokens", "ms for a turn after 2,000 tokens"]
    assert all(len(values) == 3 and min(values) > 0 for values in figures.values())


def test_a_gap_is_the_longest_wait_for_a_piece_while_the_other_request_is_served(monkeypatch):
    clock, sent = [0.0], []

    def stream(messages, tokens):
        sent.append(messages)
        for index in range(tokens if tokens > 1 else 0):
            clock[0] += {0: 9, 5: 0.25}.get(index, 0.001)  # The wait for a first token is no gap.
            yield "a"

    monkeypatch.setattr(serve, "perf_counter", lambda: clock[0])
    assert serve.longest_gap_ms(stream, lambda: "other", repeats=1) == pytest.approx(250)
    assert sent.count("other") == 2


def test_a_history_has_about_the_tokens_that_it_is_named_for():
    with serve.open_engine(serve.Host()) as engine:
        history = serve.Writer("synthetic:tiny").history(3000)
        assert 2700 < engine.generate(history, SamplingParams(max_tokens=0)).result().prompt_tokens < 3300
