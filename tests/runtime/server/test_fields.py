"""The fields that tools around a server send, and the defaults that the server fills in."""

import json
import logging

import numpy as np
import openai
import pytest

from monokernel import Engine, SamplingParams
from monokernel.runtime.server.job import Defaults
from monokernel.runtime.server.log import UnknownFields
from tests.runtime.scripted import ScriptedEngine
from tests.runtime.server.harness import HELLO, TEMPLATE, TOOLS, on_a_thread

TIMINGS = {"cache_n"} | {
    f"{phase}_{unit}"
    for phase in ("prompt", "predicted")
    for unit in ("n", "ms", "per_token_ms", "per_second")
}


@pytest.fixture(scope="module")
def real(tiny_model):
    engine = Engine(tiny_model, device="cpu", max_context=64)
    with on_a_thread(engine) as clients:
        clients.engine = engine
        yield clients


def shown(clients):
    """The last prompt."""
    return clients.engine.spell(clients.engine.fake.seen)


def test_a_seed_of_minus_one_is_random(real):
    assert len({real.complete("a", seed=-1, temperature=2, n=1).choices[0].text for _ in range(4)}) == 4


@pytest.mark.parametrize(
    "fields", [{"max_tokens": -1}, {"stop": ""}, {"stop": [""]}, {"mirostat": 0}], ids=str
)
def test_a_value_that_means_off_asks_for_nothing(scripted, fields):
    scripted.engine.say(text := "Longer than sixteen tokens.")
    assert scripted.complete("a", extra_body={"max_tokens": 99} | fields).choices[0].text == text


def test_a_stop_string_may_spell_a_control_token(scripted):
    scripted.engine.say("Yes.<|im_start|>user")
    assert scripted.chat(stop="<|im_start|>").choices[0].message.content == "Yes."


def test_min_tokens_holds_off_the_end_even_past_the_default_length(real):
    fields = {"logit_bias": {str(real.engine.tokenizer.eos): 100}}
    assert real.complete("a", **fields).usage.completion_tokens == 0
    assert real.complete("a", **fields, extra_body={"min_tokens": 18}).usage.completion_tokens == 18


def test_an_unknown_field_is_logged_once_and_a_harmless_one_never(scripted, caplog):
    scripted.engine.say("ok")
    harmless = {"cache_prompt": True, "prompt_cache_options": {}, "verbosity": "low"}
    for _ in range(2):
        assert scripted.chat(extra_body=harmless | {"new\nthing": 1}).choices[0].message.content == "ok"
    assert caplog.messages == [r"Ignoring the unknown request field 'new\nthing'."]


def test_the_log_of_unknown_fields_is_bounded(caplog):
    unknown = UnknownFields()
    for start in range(0, 3000, 60):
        unknown.note(f"{index}".ljust(10_000, "x") for index in range(start, start + 60))
    assert len(caplog.messages) == 100
    assert max(map(len, caplog.messages)) < 150


def test_a_refused_request_is_one_line_of_the_log(scripted, caplog):
    scripted.http.post("/v1/completions", json={"prompt": "a", "n": 0})
    scripted.http.get("/no%0Aroute")
    first, second = [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]
    assert first.startswith("Refused POST /v1/completions from 127.0.0.1: 400 n must be")
    assert second.startswith(r"Refused GET /no\nroute from 127.0.0.1: 404") and second.isprintable()


def test_a_last_assistant_message_is_continued_only_on_request(scripted):
    scripted.engine.say("is.")
    messages = [*HELLO, {"role": "assistant", "content": "Par"}]
    scripted.chat(messages)
    assert shown(scripted).endswith("Par<|im_end|><|im_start|>assistant!")
    reply = scripted.chat(
        messages, extra_body={"continue_final_message": True, "add_generation_prompt": False}
    )
    assert (shown(scripted)[-13:], reply.choices[0].message.content) == ("assistant\nPar", "is.")


def test_a_prompt_spells_control_tokens_only_on_request(scripted):
    engine = scripted.engine.say("ok")
    scripted.complete("<|im_start|>")
    assert list(engine.fake.seen) == list(b"<|im_start|>")
    scripted.complete("<|im_start|>", extra_body={"parse_special": True})
    assert list(engine.fake.seen) == [engine.tokenizer.token_id("<|im_start|>")]


CALL = {"id": "a", "type": "function", "function": {"name": "now", "arguments": "{}"}}


@pytest.mark.parametrize(
    "spelling",
    [
        {"content": None, "refusal": None, "audio": None, "function_call": None, "annotations": []},
        {"content": "", "reasoning_content": None, "provider_specific_fields": {"refusal": None}},
        {"content": [], "parsed": None, "name": "agent"},
        {"content": [{"type": "text", "text": "", "cache_control": {"type": "ephemeral"}}]},
        {"content": [{"type": "refusal", "refusal": ""}]},
        {"content": [{"type": "output_text", "text": "", "annotations": []}]},
        {"tool_calls": [CALL | {"index": 0, "function": CALL["function"] | {"parsed_arguments": None}}]},
        {"tool_calls": [CALL | {"function": {"name": "now", "arguments": {}}}]},
        {"tool_calls": [{"id": "a", "function": {"name": "now", "arguments": ""}}]},
        {"tool_calls": None, "function_call": CALL["function"]},
    ],
    ids=lambda spelling: "-".join(spelling),
)
def test_each_clients_spelling_of_our_call_gives_the_same_prompt(scripted, spelling):
    def prompt(fields):
        said = {"role": "assistant", "tool_calls": [CALL]} | fields
        result = {"role": "tool", "tool_call_id": "a", "content": [{"type": "text", "text": "12:00"}]}
        scripted.chat([*HELLO, said, result], tools=TOOLS)
        return shown(scripted)

    scripted.engine.say("ok")
    assert prompt(spelling) == prompt({})
    assert '<tool_call>{"name": "now", "arguments": {}}</tool_call>' in shown(scripted)


def test_timings_and_reasoning_tokens_come_whole_and_in_a_streams_last_event(scripted):
    scripted.engine.say("<think>Hm</think>ok")
    messages = [{"role": "user", "content": "Timings, please"}]
    first, again = scripted.chat(messages), scripted.chat(messages)
    usage, times = again.usage, again.timings
    assert (usage.completion_tokens, usage.completion_tokens_details.reasoning_tokens) == (6, 3)
    assert times.keys() == TIMINGS and first.timings["prompt_n"] > 1
    assert (times["cache_n"], times["prompt_n"], times["predicted_n"]) == (usage.prompt_tokens - 1, 1, 6)
    assert times["predicted_per_second"] == pytest.approx(6000 / times["predicted_ms"])
    for options in ({}, {"include_usage": True}):
        *others, last = scripted.chat(messages, stream=True, stream_options=options)
        assert last.timings.keys() == TIMINGS and not any(hasattr(other, "timings") for other in others)


@pytest.mark.parametrize("stream", [False, True])
def test_echo_scores_each_prompt_as_lm_eval_reads_it(real, stream):
    """It sums all but the last entry, which must be the reply's even if that is an end token."""
    engine, prompts = real.engine, [list(b"The sky is blue, they say"), list(b"x")]
    fields = {"echo": True, "logprobs": 2, "max_tokens": 1, "logit_bias": {str(engine.tokenizer.eos): 100}}
    reply = real.complete(prompts, stream=stream, **fields)
    pieces = [choice for each in (reply if stream else [reply]) for choice in each.choices]
    for index, ids in enumerate(prompts):
        mine = [piece for piece in pieces if piece.index == index and piece.logprobs]
        tokens, scores, tops, offsets = (
            [value for piece in mine for value in getattr(piece.logprobs, name)]
            for name in ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        )
        logits = engine.logits(ids).astype(np.float64)
        expected = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
        assert "".join(piece.text for piece in mine) == "".join(tokens[:-1]) == bytes(ids).decode()
        assert (scores[0], tops[0], offsets) == (None, None, list(range(len(ids) + 1)))
        following = [*ids[1:], engine.tokenizer.eos]
        assert scores[1:] == pytest.approx(expected[range(len(ids)), following], abs=1e-4)
        best = [sorted(top.values())[-2:] for top in tops[1:]]
        assert best == pytest.approx(np.sort(expected)[:, -2:], abs=1e-4)


def test_echo_repeats_a_text_before_each_reply_or_with_none(real):
    alone = real.engine.generate("é!", SamplingParams(temperature=0, max_tokens=2)).result().text
    assert [c.text for c in real.complete("é!", echo=True, n=2, temperature=0, max_tokens=2).choices] == [
        "é!" + alone
    ] * 2
    (choice,) = real.complete("é!", echo=True, logprobs=0, max_tokens=0).choices
    assert (choice.text, choice.logprobs.tokens) == ("é!", [r"\xc3", r"\xa9", "!"])
    assert choice.logprobs.text_offset == [0, 1, 1]
    with pytest.raises(openai.BadRequestError, match="context holds 64"):
        real.complete(["a", "b" * 65], echo=True, logprobs=1, stream=True)


def test_the_servers_defaults_hold_until_a_request_says_otherwise(tiny_model):
    variables = "{{ mood }} {{ enable_thinking }} {{ reasoning_effort }} "
    engine = ScriptedEngine(tiny_model, chat_template=variables + TEMPLATE).say("1" * 22)
    defaults = Defaults({"max_tokens": 20}, "low", {"mood": "Glad"}, parse_special=True)
    with on_a_thread(engine, defaults=defaults, alias="mine") as clients:
        clients.engine = engine

        def variables_of(**fields):
            clients.chat(extra_body=fields)
            return shown(clients).split(" ")[:3]

        assert variables_of() == ["Glad", "True", "low"]
        assert variables_of(reasoning_effort="high") == ["Glad", "True", "high"]
        assert variables_of(reasoning_effort="none")[:2] == ["Glad", "False"]
        assert variables_of(chat_template_kwargs={"enable_thinking": False, "mood": "Sad"}) == [
            "Sad",
            "False",
            "",
        ]

        replies = [clients.complete("<|im_end|>"), clients.chat(), clients.chat(max_tokens=-1)]
        assert [reply.usage.completion_tokens for reply in replies] == [20, 20, 22]
        assert replies[0].usage.prompt_tokens == 1
        assert clients.complete("<|im_end|>", extra_body={"parse_special": False}).usage.prompt_tokens == 10
        assert {reply.model for reply in replies} == {clients.openai.models.retrieve("mine").id} == {"mine"}


def test_only_the_listed_origins_may_call_from_a_browser(scripted, tiny_model):
    def allowed(clients, origin):
        asking = {"access-control-request-method": "POST", "access-control-request-headers": "x-api-key"}
        before = clients.http.options("/v1/completions", headers={"origin": origin} | asking)
        call = clients.http.post("/v1/completions", headers={"origin": origin}, content=json.dumps({}))
        assert (before.status_code == 200) == ("access-control-allow-origin" in call.headers)
        return call.headers.get("access-control-allow-origin") == origin

    page = "http://localhost:3000"
    with on_a_thread(ScriptedEngine(tiny_model), cors_origins=(page,), api_key="secret") as clients:
        assert (allowed(clients, page), allowed(clients, page + "1")) == (True, False)
    assert not allowed(scripted, page)
