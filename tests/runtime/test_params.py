import numpy as np
import pytest

from monokernel import MonokernelError, SamplingParams
from monokernel.runtime.device import Sampling
from monokernel.runtime.params import resolve


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", "hot"),
        ("temperature", -0.1),
        ("temperature", float("nan")),
        ("temperature", float("inf")),
        ("top_k", 1.5),
        ("top_k", -1),
        ("top_k", True),
        ("top_p", 1.1),
        ("min_p", -1),
        ("seed", 2**64),
        ("max_tokens", -1),
        ("stop", [""]),
        ("stop", [3]),
        ("stop", 3),
        ("ignore_eos", "no"),
        ("repeat_penalty", 1.1),
        ("presence_penalty", 0.5),
        ("frequency_penalty", 0.5),
    ],
)
def test_a_bad_value_is_refused_by_name(name, value):
    with pytest.raises(MonokernelError, match=name):
        SamplingParams(**{name: value})


def test_one_stop_string_is_not_a_list_of_characters():
    assert SamplingParams(stop="END").stop == ("END",)


def test_the_caller_outranks_the_file_and_the_file_outranks_the_defaults():
    params = SamplingParams(top_k=0, seed=np.int64(3), ignore_eos=True)
    found = resolve(params, {"top_k": 20, "temperature": 0.6}, vocab=100)
    assert found == Sampling(temperature=0.6, top_k=0, top_p=0.95, min_p=0.05, seed=3, stops_at_end=False)


def test_extreme_values_reach_the_device_in_its_range():
    found = resolve(SamplingParams(temperature=1e-300, top_k=10**30), {}, vocab=100)
    assert (found.temperature, found.top_k) == (0, 0)


def test_each_unseeded_request_gets_its_own_seed():
    assert len({resolve(SamplingParams(), {}, vocab=100).seed for _ in range(5)}) == 5
