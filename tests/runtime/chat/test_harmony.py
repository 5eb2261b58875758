"""gpt-oss from its checkpoint to the server: end tokens, channels, calls and sessions."""

import json
import os
from pathlib import Path

import pytest

from monokernel import Engine, SamplingParams
from monokernel.loader.convert.conversion import convert
from monokernel.loader.model import load_model
from tests.loader.convert.checkpoints import added_token, bpe_tokenizer, tiny_checkpoint
from tests.loader.test_llama_cpp import MXFP4
from tests.runtime.scripted import TOOLS
from tests.runtime.server.harness import on_a_thread
from tests.runtime.server.reciter import Reciter

#: As published for o200k.
PATTERN = "|".join(
    [
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ]
)
NAMES = ("startoftext", "endoftext", "return", "constrain", "channel", "start", "end", "message", "call")
IDS = {name: 261 + index for index, name in enumerate(NAMES)}
#: Harmony's layout, for where the published template is not at hand.
SHORT_TEMPLATE = (
    "<|start|>system<|message|>{{ tools | tojson if tools }}<|end|>{% set last = namespace() %}"
    "{% for m in messages %}{% if m.tool_calls %}{% set last.name = m.tool_calls[0].function.name %}"
    "{% if m.thinking or m.content %}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking or m.content }}<|end|>{% endif %}"
    "<|start|>assistant to=functions.{{ last.name }}<|channel|>commentary json<|message|>"
    "{{ m.tool_calls[0].function.arguments | tojson }}<|call|>"
    "{% elif m.role == 'tool' %}<|start|>functions.{{ last.name }} to=assistant<|channel|>commentary"
    "<|message|>{{ m.content | tojson }}<|end|>"
    "{% else %}<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}"
    "<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{{ '<|start|>assistant' if add_generation_prompt }}"
)
NEXT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>Hm.{NEXT}"
ASIDE = f"<|channel|>commentary<|message|>Wait.{NEXT}"
CALL = '<|channel|>commentary to=functions.now <|constrain|>json<|message|>{"zone": "UTC"}<|call|>'
ANSWER = "<|channel|>final<|message|>Noon."
RESULT = '<|start|>functions.now to=assistant<|channel|>commentary<|message|>"12:00"' + NEXT
ASK = {"role": "user", "content": "Time?"}


@pytest.fixture(scope="module", params=["short", pytest.param("published", marks=pytest.mark.slow)])
def model(request, tmp_path_factory):
    template, folder = SHORT_TEMPLATE, tmp_path_factory.mktemp("gpt-oss")
    if request.param == "published":
        if not (templates := os.environ.get("MONOKERNEL_TEMPLATES")):
            pytest.skip(
                "Set MONOKERNEL_TEMPLATES to models/templates of https://github.com/ggml-org/llama.cpp"
            )
        template = Path(templates, "openai-gpt-oss-120b.jinja").read_text()
    added = [added_token(token, f"<|{name}|>") for name, token in IDS.items()]
    tiny_checkpoint(
        folder, **MXFP4, hidden_size=64, tokenizer=bpe_tokenizer(PATTERN) | {"added_tokens": added}
    )
    ends = [IDS[name] for name in ("return", "endoftext", "call")]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    (folder / "tokenizer_config.json").write_text(
        '{"bos_token": "<|startoftext|>", "eos_token": "<|return|>"}'
    )
    (folder / "chat_template.jinja").write_text(template)
    return convert(folder, folder / "m.gguf")


@pytest.fixture(scope="module")
def server(model):
    with on_a_thread(engine := Reciter(model)) as clients:
        clients.engine = engine
        yield clients


@pytest.fixture
def engine(server):
    return server.engine


def calls_of(reply):
    return [(call["name"], call["arguments"]) for call in reply.tool_calls]


def test_its_pre_tokenizer_and_end_tokens_are_recognised(model):
    loaded = load_model(model)
    assert loaded.metadata.text("tokenizer.ggml.pre") == "gpt-4o"
    assert loaded.end_tokens == (IDS["return"], IDS["endoftext"], IDS["call"])


@pytest.mark.parametrize(
    ("said", "reasoning", "text"),
    [
        (THOUGHT + ANSWER, "Hm.", "Noon."),
        (ANSWER, "", "Noon."),
        (THOUGHT + "<|channel|>commentary<|message|>Noon.", "Hm.", "Noon."),
        (THOUGHT + "<|channel|>final <|constrain|>json<|message|>{}", "Hm.", "{}"),
        (THOUGHT + "<|channel|>final json<|message|>{}", "Hm.", "{}"),
        ("<|channel|>commentary to=assistant" + THOUGHT + ANSWER, "Hm.", "Noon."),
        (THOUGHT + "<|channel|>commentary" + ANSWER, "Hm.", "Noon."),
    ],
)
@pytest.mark.parametrize("tools", [None, TOOLS], ids=["chat", "tools"])
def test_no_header_shows_in_an_answer(engine, said, reasoning, text, tools):
    reply = engine.say(said).generate([ASK], tools=tools).result()
    assert (reply.reasoning, reply.text, reply.finish_reason) == (reasoning, text, "eos")


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.now <|constrain|>json",
        "<|channel|>commentary to=functions.now<|constrain|>json",
        "<|channel|>commentary to=functions.now json",
        "<|channel|>commentary to=functions.now code",
        "<|channel|>commentary to=functions.now<|channel|>commentary",
        "<|channel|>analysis to=functions.now",
        " to=functions.now<|channel|>commentary json",
        " to=functions.now<|channel|>analysis <|constrain|>json",
    ],
)
def test_each_header_of_a_call_is_read(engine, header):
    reply = engine.say(f"{THOUGHT}{header}<|message|>{{}}<|call|>").generate([ASK], tools=TOOLS).result()
    assert (reply.reasoning, reply.text, calls_of(reply)) == ("Hm.", "", [("now", {})])


def test_a_session_goes_on_after_a_call_and_after_an_answer(engine):
    session = engine.say(THOUGHT + CALL).session(tools=TOOLS)
    (call,) = session.chat(ASK).result().tool_calls
    engine.say(ANSWER)
    assert (
        session.chat({"role": "tool", "tool_call_id": call["id"], "content": "12:00"}).result().text
        == "Noon."
    )
    session.chat("Thanks").result()
    assert engine.prompt.endswith(
        f"Time?{NEXT}{THOUGHT}{CALL}{RESULT}{ANSWER}<|end|><|start|>user<|message|>Thanks{NEXT}"
    )


def test_a_session_closes_reasoning_that_was_cut_short(engine):
    session = engine.say(THOUGHT + ANSWER).session()
    assert session.chat(ASK, SamplingParams(max_tokens=12)).result().reasoning == "Hm"
    session.chat("Well?").result()
    assert engine.prompt.endswith(
        f"<|message|>Hm{NEXT}<|channel|>final<|message|><|end|><|start|>user<|message|>Well?{NEXT}"
    )


def test_a_summary_is_an_answer_with_its_header(engine):
    session = engine.say(THOUGHT + ANSWER).session()
    for _ in range(2):
        session.chat(ASK).result()
    session.compact(1, summary="We spoke.")
    assert f"{NEXT}<|channel|>final<|message|>We spoke.<|end|><|start|>user" in engine.spell(session.tokens)


def test_a_begun_answer_goes_on_in_the_final_channel(server):
    server.engine.recite("oon.")
    begun = [ASK, {"role": "assistant", "content": "N"}]
    reply = server.http.post("/v1/messages", json={"messages": begun, "max_tokens": 9}).json()
    assert reply["content"] == [{"type": "text", "text": "oon."}]
    assert server.engine.prompt.endswith(f"Time?{NEXT}<|channel|>final<|message|>N")


@pytest.mark.parametrize("stream", [False, True])
def test_the_server_takes_a_call_and_its_result(server, stream):
    def turn():
        if not stream:
            return server.chat(messages, tools=TOOLS).choices[0]
        with server.openai.chat.completions.stream(model="any", messages=messages, tools=TOOLS) as events:
            return events.get_final_completion().choices[0]

    server.engine.recite(THOUGHT + ASIDE + CALL, THOUGHT + ANSWER)
    messages = [ASK]
    first = turn()
    (call,) = first.message.tool_calls
    assert (first.message.reasoning_content, first.message.content) == ("Hm.", "Wait.")
    assert (first.finish_reason, json.loads(call.function.arguments)) == ("tool_calls", {"zone": "UTC"})
    messages += [first.message, {"role": "tool", "tool_call_id": call.id, "content": "12:00"}]
    second = turn()
    assert (second.message.content, second.finish_reason) == ("Noon.", "stop")
    assert "Hm." in server.engine.prompt and server.engine.prompt.endswith('"UTC"}<|call|>' + RESULT)


@pytest.mark.slow
def test_the_forward_pass_follows_a_grammar_through_the_channels(model):
    closing = {IDS["end"]: 100.0, IDS["return"]: 50.0}
    with Engine(model, device="cpu", max_context=2048) as engine:
        params = SamplingParams(max_tokens=200, regex="4[0-9]", temperature=0, logit_bias=closing)
        reply = engine.generate([ASK], params).result()
    assert (int(reply.text) // 10, reply.finish_reason) == (4, "eos")
