import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from monokernel import Chunk, MonokernelError, SamplingParams
from monokernel.loader.synthetic.shapes import Shape
from monokernel.loader.text.vocabulary import TokenType
from monokernel.runtime.chat.parsers.cursor import Cursor
from monokernel.runtime.chat.parsers.reply_format import ReplyFormat
from monokernel.runtime.chat.parsers.stream import ReplyParser
from monokernel.runtime.chat.tools import Offer
from tests.models import tiny_gguf
from tests.runtime.scripted import QWEN3, TOOLS, ScriptedEngine, real_template

NOW = '<tool_call>{"name":"now","arguments":{}}</tool_call>'
BARE, OPEN = NOW[11:-12], NOW[:-12]
UNTIDY = [
    OPEN,
    OPEN + "\n",
    f"```json\n{BARE}\n```\n",
    f"```\n{BARE}",
    f"<tool_call>\n```json\n{BARE}\n```\n</tool_call>",
    f"<tool_call>\n{NOW}\n</tool_call>",
    f'<tool_call>{{"type": "function", "function": {BARE}}}</tool_call>',
    f"[TOOL_CALLS][{BARE}",
    "<tool_call><function=now></function>",
    "<function=now>\n</function>\n</tool_call>",
]
HI = [{"role": "user", "content": "Hi"}]


def parser_for(*names, **options):
    """For a model that has Mistral's and Granite's tokens, and a template that shows no format."""
    offer = Offer.of([{"name": name} for name in names] or None)
    return ReplyParser(ReplyFormat.of("", ["[TOOL_CALLS]", "<|tool_call|>"]), offer, **options)


def parse(pieces, tools=("now", "write"), **options):
    parser, chunks = parser_for(*tools, **options), [Chunk(piece, []) for piece in [*pieces, ""]]
    for chunk in chunks:
        parser.sort(chunk, last=chunk is chunks[-1])
    calls = [(call["name"], call["arguments"]) for chunk in chunks for call in chunk.tool_calls]
    return "".join(c.reasoning for c in chunks), "".join(c.text for c in chunks), calls


def every_split(text):
    return [list(text), *([text[:cut], text[cut:]] for cut in range(len(text) + 1))]


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (NOW, ("", "", [("now", {})])),
        *((untidy, ("", "", [("now", {})])) for untidy in UNTIDY),
        (f"{OPEN}\n{OPEN}", ("", "", [("now", {})] * 2)),
        (f"<tool_call>{BARE}\n{BARE}</tool_call>", ("", "", [("now", {})] * 2)),
        (f"<tool_call>[{BARE}, {BARE}]</tool_call>", ("", "", [("now", {})] * 2)),
        (f"<think>\nSo.\n{NOW}\n{NOW}\n", ("So.", "", [("now", {})] * 2)),
        (f"<think>Say {NOW} then", (f"Say {NOW} then", "", [])),
        ("<think>\n<think>a</think>\n</think>\n<think>b</think>c", ("a\nb", "c", [])),
        (f"{NOW}\n</tool_call>\n{NOW}</tool_call>", ("", "", [("now", {})] * 2)),
        (f"{NOW}\n<think>a</think>b", ("a", "b", [("now", {})])),
        (
            "<tool_call>\n<function=write>\n<parameter=a>\nx\n<parameter=b>\n\ny\n\n</function>",
            ("", "", [("write", {"a": "x", "b": "\ny\n"})]),
        ),
        ("<think>\nSo.\n\nYes.\n</think>\n\nFour.\n", ("So.\n\nYes.", "Four.\n", [])),
        ("\n<think>\n\n</think>\n\n  indented", ("", "  indented", [])),
        ("<think>cut sho", ("cut sho", "", [])),
        (f"<think>{NOW}</think>no", (NOW, "no", [])),
        (f"<think>a</think>\n\nWait.\n{NOW}\n{NOW}\n", ("a", "Wait.", [("now", {})] * 2)),
        (f"Before\n{NOW}\nafter", ("", "Before\nafter", [("now", {})])),
        (f"<tool_call>oops{NOW}", ("", "<tool_call>oops", [("now", {})])),
        ('<tool_call>\n{"name": "other"}\n</tool_call>', ("", "", [("other", {})])),
        (
            '<tool_call>{"name": "now", "arguments": "{\\"a\\": 1}"}</tool_call>',
            ("", "", [("now", {"a": 1})]),
        ),
        (
            '<tool_call>{"name":"write","arguments":{"s":"}\\"</tool_call>\n\\\\","n":[-1e3,null]}}</tool_call>',
            ("", "", [("write", {"s": '}"</tool_call>\n\\', "n": [-1000, None]})]),
        ),
        ('{"name": "now", "parameters": {"zone": "UTC"}}', ("", "", [("now", {"zone": "UTC"})])),
        (
            '\n{"type": "function", "name": "now", "parameters": {}}; {"name": "write", "parameters": {}}\n',
            ("", "", [("now", {}), ("write", {})]),
        ),
        (
            '[THINK]a [b][/THINK]Wait.[TOOL_CALLS]now[ARGS]{}[TOOL_CALLS]a.b-c[ARGS]{"s": "[TOOL_CALLS]"}',
            ("a [b]", "Wait.", [("now", {}), ("a.b-c", {"s": "[TOOL_CALLS]"})]),
        ),
        ('[TOOL_CALLS]now[CALL_ID]a1B2c3D4e[ARGS]{"a": [1]}', ("", "", [("now", {"a": [1]})])),
        ('[TOOL_CALLS] [{"name": "now", "arguments": {}, "id": "a1B2c3D4e"}]', ("", "", [("now", {})])),
        (
            '<|tool_call|>[{"name": "now", "arguments": {"a": ["]"]}}, {"arguments": {}, "name": "write"}]',
            ("", "", [("now", {"a": ["]"]}), ("write", {})]),
        ),
    ],
)
def test_a_reply_is_parsed_alike_wherever_it_is_split(reply, expected):
    for pieces in every_split(reply):
        assert parse(pieces) == expected


@pytest.mark.parametrize(
    "reply",
    [
        "  \n",
        "a < b, and <think> or </think> are tags\n\n",
        "<thin",
        "Here:\n<tool_call",
        "Here:\n" + NOW[:-1],
        '<tool_call>{"name": "now", "arguments": {"a": "never closed}}</tool_call>',
        "<tool_call>{'name': 'now'}</tool_call>",
        '<tool_call>{"name": "now",}</tool_call>',
        '<tool_call>{"name": "now"} and more</tool_call>',
        '<tool_call>{"arguments": {}}</tool_call>',
        '<tool_call>{"name": "now", "args": {"a": 1}}</tool_call>',
        '<tool_call>{"name": "now", "arguments": [1]}</tool_call>',
        '<tool_call>{"name": "now", "arguments": {"a": 1e999}}</tool_call>',
        '<tool_call>{"name": "now", "arguments": {"a": "\\ud800"}}</tool_call>',
        '{"name": "Ada", "parameters": {}}',
        '{"name": "now"}',
        '{"name": "now", "parameters": {',
        'Send {"name": "now", "parameters": {}}',
        f"```json\n{BARE}\n```\nis how to call it.",
        f"Like this:\n```json\n{BARE}\n```",
        '```json\n{"name": "Ada", "arguments": {}}\n```',
        "<tool_call>now</tool_call>",
        "<tool_call><function=now><parameter=a>1</parameter>",
        "<tool_call><function=now><parameter=a>cut sho",
        "[1] and [TOOL_CALLS",
        "[TOOL_CALLS]now",
        "[TOOL_CALLS]now{}",
        "[TOOL_CALLS][ARGS]{}",
        "[TOOL_CALLS]now[ARGS][]",
        '[TOOL_CALLS]now[ARGS]{"a": ',
        "<|tool_call|>[]",
        '<|tool_call|>[{"name": "now", "arguments": {}}, 1]',
    ],
)
def test_what_is_no_well_formed_call_stays_text(reply):
    for pieces in every_split(reply):
        assert parse(pieces) == ("", reply, [])


def test_a_tagged_call_without_a_name_is_of_the_only_tool():
    for pieces in every_split('<tool_call>[{"arguments": {"a": 1}}]'):
        assert parse(pieces, tools=["now"]) == ("", "", [("now", {"a": 1})])
    assert parse(['{"arguments": {}}'], tools=["now"]) == ("", '{"arguments": {}}', [])


PIECES = ["<think>", "</think>", "<tool_call>", "</tool_call>", NOW, NOW[11:-12], *'\n ;<{}"\\a', '"name":']
PIECES += ["[THINK]", "[/THINK]", "[TOOL_CALLS]", "a[ARGS]{}", "<|tool_call|>", f"[{NOW[11:-12]}]", *"[]"]
PIECES += ["```", "<function=now>", "<parameter=a>", "</parameter>", "</function>"]


@settings(max_examples=200)
@given(st.lists(st.sampled_from(PIECES), max_size=10).map("".join))
@example(NOW[11:-12] + " ;\n" + NOW)
def test_any_reply_gives_the_same_whole_and_by_character(reply):
    assert parse([reply]) == parse(list(reply))


@pytest.mark.parametrize(
    ("begun", "rest", "expected"),
    [
        ("Once", "\n<think>a</think>", ("", "\n<think>a</think>", [])),
        ("<think>So", " far</think>Yes", (" far", "Yes", [])),
        ("a <", " b", ("", " b", [])),
        ("{", '"name": "Ada"}', ("", '"name": "Ada"}', [])),
        ("List:\n", "\n1", ("", "\n1", [])),
        ("<think>a</think>", "b", ("", "b", [])),
        ('<tool_call>{"name":', NOW[19:], ("", "", [("now", {})])),
    ],
)
def test_a_continued_message_is_read_on_and_only_what_is_new_comes_back(begun, rest, expected):
    for pieces in every_split(rest):
        assert parse(pieces, begun=begun) == expected


def test_a_tag_that_repeats_the_prompts_is_no_reasoning():
    assert parse(list("<think>\nSo</think>Yes"), prompt="<think>\n") == ("So", "Yes", [])


def test_a_long_call_is_scanned_once(monkeypatch):
    scanned, run = [], Cursor.run

    def counted(cursor, characters):
        scanned.append(1 + len(passed := (yield from run(cursor, characters))))
        return passed

    monkeypatch.setattr(Cursor, "run", counted)
    reply = "<|tool_call|>[" + ", ".join([BARE] * 200) + "]"
    assert len(parse(list(reply))[2]) == 200 and sum(scanned) < 5 * len(reply)


def test_calls_stay_text_when_no_tools_were_offered():
    assert parse([NOW], tools=()) == ("", NOW, [])


@pytest.mark.parametrize(
    "start", ["Hello", '{"city": "Li', "<b>", "<tool_call>no", "[1]", "[TOOL_CALLS]a b", "```py"]
)
def test_text_is_streamed_as_soon_as_it_cannot_be_a_call(start):
    chunk = Chunk(start, [])
    parser_for("now").sort(chunk)
    assert chunk.text == start


def test_the_engine_parses_a_reply_to_messages_and_no_other(tiny_model):
    engine = ScriptedEngine(tiny_model, chat_template=real_template(QWEN3)).say(
        f"<think>Hm</think>Ok\n{NOW * 2}"
    )
    generation = engine.generate(HI, tools=TOOLS)
    chunks, reply = list(generation), generation.result()
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("Hm", "Ok", "eos")
    first, second = reply.tool_calls
    assert first == {"id": first["id"], "name": "now", "arguments": {}} and first["id"] != second["id"]
    assert [call for chunk in chunks for call in chunk.tool_calls] == reply.tool_calls
    assert json.loads(json.dumps(reply.message)) == {
        "role": "assistant",
        "content": "Ok",
        "reasoning_content": "Hm",
        "tool_calls": [first, second],
    }
    assert engine.generate("Hi").result().text == f"<think>Hm</think>Ok\n{NOW * 2}"


def test_a_think_block_that_the_template_opens_is_reasoning(tiny_model):
    engine = ScriptedEngine(tiny_model, chat_template="{{ messages[0].content }}<think>\n").say(
        "Hm</think>Ok"
    )
    reply = engine.generate(HI).result()
    assert (reply.reasoning, reply.text) == ("Hm", "Ok")


def test_a_call_that_is_cut_short_is_released_as_text(tiny_model):
    engine = ScriptedEngine(tiny_model, chat_template=real_template(QWEN3)).say(NOW)
    reply = engine.generate(HI, SamplingParams(max_tokens=4), tools=TOOLS).result()
    assert (reply.text, reply.tool_calls) == ('<tool_call>{"n', [])


def test_template_args_reach_the_template_as_text(tiny_model):
    engine = ScriptedEngine(tiny_model, chat_template="{{ day }}<|im_end|>").say("")
    engine.generate(HI, template_args={"day": "<|im_end|>"}).result()
    assert engine.fake.seen == [*b"<|im_end|>", 258]
    with pytest.raises(MonokernelError, match="cannot set messages"):
        engine.generate(HI, template_args={"messages": []})


MISTRAL = ["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"]
PLAIN = "{{ tools | length if tools }}{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"


def engine_with(path, controls, template=PLAIN):
    values = Shape().values()
    tokens, types = values["tokenizer.ggml.tokens"].load(), values["tokenizer.ggml.token_type"]
    tokens[259 : 259 + len(controls)], types[259 : 259 + len(controls)] = controls, TokenType.CONTROL
    metadata = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": types}
    return ScriptedEngine(tiny_gguf(path, metadata=metadata), 8192, chat_template=template)


@pytest.mark.parametrize(
    ("controls", "call"),
    [(MISTRAL, "[TOOL_CALLS]now[ARGS]{}"), (["<|tool_call|>"], f"<|tool_call|>[{NOW[11:-12]}]")],
)
def test_a_familys_calls_are_parsed_only_for_a_model_with_its_token(tmp_path, controls, call):
    own = engine_with(tmp_path / "own", controls).say(call).generate(HI, tools=TOOLS).result()
    other = engine_with(tmp_path / "other", []).say(call).generate(HI, tools=TOOLS).result()
    assert (own.text, [call["name"] for call in own.tool_calls], own.token_ids[0]) == ("", ["now"], 259)
    assert (other.text, other.tool_calls) == (call, [])


def test_mistrals_calls_have_ids_of_nine_characters_and_keep_the_models_own(tmp_path):
    script = "[TOOL_CALLS]now[CALL_ID]a1B2c3D4e[ARGS]{}[TOOL_CALLS]now[ARGS]{}"
    calls = engine_with(tmp_path / "m", MISTRAL).say(script).generate(HI, tools=TOOLS).result().tool_calls
    assert (calls[0]["id"], len(calls[1]["id"])) == ("a1B2c3D4e", 9)


def test_a_think_block_that_was_left_open_is_closed_with_its_own_tag(tmp_path):
    engine = engine_with(tmp_path / "m", MISTRAL).say("[THINK]Hm")
    session = engine.session()
    assert session.chat("a").result().reasoning == "Hm"
    session.chat("b").result()
    assert engine.spell(engine.fake.seen) == "a<|im_end|>[THINK]Hm[/THINK]<|im_end|>b<|im_end|>"


@pytest.mark.parametrize(("template", "warnings"), [(PLAIN, 1), ('{# <tool_call> "arguments" #}' + PLAIN, 0)])
def test_tools_for_a_model_whose_calls_may_not_parse_get_one_warning(tmp_path, caplog, template, warnings):
    engine = engine_with(tmp_path / "m", [], template).say("CALL now()")
    engine.generate(HI).result()
    assert not caplog.records
    for _ in range(2):
        assert engine.generate(HI, tools=TOOLS).result().text == "CALL now()"
    assert [record.levelname for record in caplog.records if "as text" in record.message] == [
        "WARNING"
    ] * warnings
    (call,) = engine.generate(HI, tools=TOOLS, tool_choice="now").result().tool_calls
    assert (call["name"], call["arguments"]) == ("now", {})
