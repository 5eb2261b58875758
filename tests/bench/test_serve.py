import pytest

from monokernel.bench import serve


@pytest.mark.slow
def test_the_server_benchmark_times_each_figure_both_ways():
    figures = serve.measure(repeats=2, tokens=200)
    assert [len(values) for values in figures.values()] == [2] * 4
    assert all(0 < rate <= 1 / 150e-6 for rate in figures["tokens/s, steps of 150 µs"])
