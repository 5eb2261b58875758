import re
from dataclasses import replace
from functools import reduce
from itertools import combinations
from types import MappingProxyType

import numpy as np
import pytest

from monokernel import MonokernelError, SamplingParams
from monokernel.runtime.backends.interface import Sampling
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
        ("stop", ["x"] * 1025),
        ("stop", "x" * 4097),
        ("stop_tokens", 5),
        ("stop_tokens", ["</s>"]),
        ("repeat_penalty", 0),
        ("repeat_window", -2),
        ("presence_penalty", float("nan")),
        ("frequency_penalty", "high"),
        ("logit_bias", [(1, 2.0)]),
        ("logit_bias", {"the": 1}),
        ("logit_bias", {1: float("inf")}),
        ("logit_bias", dict.fromkeys(range(1025), 1)),
        ("logprobs", 21),
        ("logprobs", True),
        ("min_tokens", -1),
        ("json_schema", '{"type": "string"}'),
        ("json_schema", [{}]),
        ("json_schema", True),
        ("json_schema", {"enum": {1, 2}}),
        ("json_schema", {"maximum": float("nan")}),
        ("json_schema", reduce(lambda inner, _: {"items": inner}, range(50_000), {})),
        ("json_schema", np.ndarray),
        ("regex", re.compile("a")),
        ("grammar", b"root ::= [a]"),
    ],
)
def test_a_bad_value_is_refused_by_name(name, value):
    with pytest.raises(MonokernelError, match=name):
        SamplingParams(**{name: value})


def test_one_stop_string_is_not_a_list_of_characters():
    assert SamplingParams(stop="END").stop == ("END",)


@pytest.mark.parametrize("pair", [*combinations({"json_schema": {}, "regex": "", "grammar": ""}.items(), 2)])
def test_two_constraints_are_refused_even_if_empty(pair):
    with pytest.raises(MonokernelError, match=f"{pair[0][0]} and {pair[1][0]}"):
        SamplingParams(**dict(pair))


def test_min_tokens_may_reach_max_tokens_but_not_pass_it():
    assert (
        SamplingParams(min_tokens=5, max_tokens=5).min_tokens == SamplingParams(min_tokens=5).min_tokens == 5
    )
    with pytest.raises(MonokernelError, match="min_tokens is 1, but max_tokens allows only 0"):
        SamplingParams(min_tokens=1, max_tokens=0)


def test_a_schema_is_copied_whole_and_in_its_order():
    choices = ["x"]
    params = SamplingParams(json_schema={"properties": MappingProxyType({"b": {"enum": choices}, "a": {}})})
    choices.append("y")
    assert [*params.json_schema["properties"].items()] == [("b", {"enum": ["x"]}), ("a", {})]
    assert {params, replace(params)} == {params}


def test_the_caller_outranks_the_file_and_the_file_outranks_the_defaults():
    params = SamplingParams(top_k=0, seed=np.int64(3), ignore_eos=True)
    found = resolve(params, {"top_k": 20, "temperature": 0.6}, vocab=100)
    assert found == Sampling(temperature=0.6, top_k=0, top_p=0.95, min_p=0.05, seed=3, stops_at_end=False)


def test_extreme_values_reach_the_device_in_its_range():
    found = resolve(SamplingParams(temperature=1e-300, top_k=10**30), {}, vocab=100)
    assert (found.temperature, found.top_k) == (0, 0)


@pytest.mark.parametrize("given", [{"stop_tokens": [100]}, {"logit_bias": {100: 1}}])
def test_a_token_past_the_vocabulary_is_refused(given):
    with pytest.raises(MonokernelError, match="0 to 99, not 100"):
        resolve(SamplingParams(**given), {}, vocab=100)


def test_a_ban_reaches_the_device_as_a_finite_bias():
    found = resolve(SamplingParams(logit_bias={7: np.float32(-np.inf), np.int32(2): 1}), {}, vocab=100)
    assert found.logit_bias == ((2, 1.0), (7, -1e9))


@pytest.mark.parametrize(("window", "expected"), [(None, (1.1, 9)), (0, (1.0, 0)), (-1, (1.1, 2**20))])
def test_the_repeat_window_is_the_files_or_off_or_the_whole_context(window, expected):
    found = resolve(SamplingParams(repeat_window=window), {"repeat_penalty": 1.1, "repeat_window": 9}, 100)
    assert (found.repeat_penalty, found.repeat_window) == expected


def test_each_unseeded_request_gets_its_own_seed():
    assert len({resolve(SamplingParams(), {}, vocab=100).seed for _ in range(5)}) == 5
