"""What each kind of prompt becomes, as the device sees it."""

import asyncio

import pytest

from monokernel import MonokernelError, PromptTooLongError
from monokernel.loader.model import load_model
from tests.models import tiny_gguf
from tests.runtime.scripted import TOOLS, ScriptedEngine

END_OF_TEXT, IM_START, IM_END = 256, 257, 258
TEMPLATE = (
    "{{ tools | tojson if tools }}{{ day }}{{ '!' if enable_thinking }}"
    "{% for m in messages %}<|im_start|>{{ m.content | trim }}<|im_end|>{% endfor %}"
    "{{ '<|im_start|>' if add_generation_prompt }}"
)
ASKED = [{"role": "user", "content": "Q"}]
BEGUN = [*ASKED, {"role": "assistant", "content": "1, "}]


@pytest.fixture
def engine(tiny_model):
    return ScriptedEngine(load_model(tiny_model, chat_template=TEMPLATE), max_context=256).say("2")


def seen(engine, *arguments, **options):
    engine.generate(*arguments, **options).result()
    return list(engine.fake.seen)


def test_raw_text_spells_control_tokens_only_when_asked_to(engine):
    assert seen(engine, "1<|im_end|>2", parse_special=True) == [*b"1", IM_END, *b"2"]
    assert IM_END not in seen(engine, "1<|im_end|>2")


def test_a_bos_that_the_text_spells_is_not_doubled(tmp_path):
    keys = {"tokenizer.ggml.add_bos_token": True, "tokenizer.ggml.bos_token_id": END_OF_TEXT}
    engine = ScriptedEngine(tiny_gguf(tmp_path / "m.gguf", metadata=keys)).say("2")
    for text in ("1", "<|endoftext|>1"):
        assert seen(engine, text, parse_special=True) == [END_OF_TEXT, *b"1"]


def test_a_last_message_is_continued_only_when_asked_to_and_the_reply_is_its_rest(engine):
    start = [IM_START, *b"Q", IM_END, IM_START]
    assert seen(engine, BEGUN) == [*start, *b"1,", IM_END, IM_START]
    assert seen(engine, BEGUN, continue_final_message=True) == [*start, *b"1, "]
    assert engine.generate(BEGUN, continue_final_message=True).result().text == "2"


def test_a_continued_think_block_goes_on_as_reasoning(engine):
    begun = [*ASKED, {"role": "assistant", "content": [{"type": "text", "text": "<think>" + "1 " * 40}]}]
    reply = engine.say("2</think>3").generate(begun, continue_final_message=True).result()
    assert (reply.reasoning, reply.text) == ("2", "3")


@pytest.mark.parametrize(
    ("prompt", "options"),
    [
        ("1<|im_end|>", {}),
        ("1<|im_end|>", {"parse_special": True}),
        ([1, 2, 3], {}),
        (BEGUN, {}),
        (BEGUN, {"continue_final_message": True}),
        (ASKED, {"tools": TOOLS}),
        (ASKED, {"tools": [seen]}),
        (ASKED, {"think": True, "template_args": {"day": "Monday"}}),
    ],
)
def test_the_count_is_the_length_that_the_device_is_given_in_either_form(engine, prompt, options):
    async def awaited():
        reply = await (await engine.agenerate(prompt, **options)).aresult()
        return await engine.acount_tokens(prompt, **options), reply.prompt_tokens

    count = engine.count_tokens(prompt, **options)
    assert not engine.fake.launches
    assert (count, *asyncio.run(awaited())) == (len(seen(engine, prompt, **options)),) * 3


@pytest.mark.parametrize(
    ("what", "give"),
    [
        ("The prompt", lambda engine, text: engine.generate(text)),
        ("The prompt", lambda engine, text: engine.session().chat(text)),
        ("The prediction", lambda engine, text: engine.generate("Q", prediction=text)),
        ("The system text", lambda engine, text: engine.session(text)),
        ("What is appended", lambda engine, text: engine.session().append(text)),
    ],
)
def test_a_text_far_past_the_context_is_refused_from_its_start(engine, what, give):
    with pytest.raises(PromptTooLongError, match=f"{what} has 500,000 characters, and so at least 2,048 "):
        give(engine, "#" * 500_000)


def test_a_prompt_is_counted_though_it_does_not_fit(engine):
    assert [engine.count_tokens(prompt) for prompt in ("", "1" * 300, [1] * 300)] == [0, 300, 300]
    with pytest.raises(PromptTooLongError):
        engine.generate("1" * 300)


@pytest.mark.parametrize("method", ["generate", "count_tokens"])
@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        (ASKED, {"parse_special": True}, "parse_special is for raw text"),
        ("1", {"parse_special": "no"}, "parse_special must be True or False"),
        ("1", {"continue_final_message": True}, "need messages"),
        (ASKED, {"continue_final_message": True}, "has the role user"),
        (BEGUN, {"continue_final_message": 1}, "continue_final_message must be True or False"),
        ([331], {}, "331"),
    ],
)
def test_an_option_that_cannot_act_is_refused(engine, method, prompt, options, message):
    with pytest.raises(MonokernelError, match=message):
        getattr(engine, method)(prompt, **options)
