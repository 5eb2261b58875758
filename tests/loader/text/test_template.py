import os
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from monokernel.errors import MonokernelError
from monokernel.loader.model import load_model
from monokernel.loader.synthetic.shapes import CHATML
from monokernel.loader.text import sandbox
from monokernel.loader.text.template import ChatTemplate
from tests.loader.oracles import shared
from tests.loader.text.test_tokenizer import CONTROL, TINY, bpe
from tests.models import tiny_gguf

START, END, THINK, END_THINK = 257, 258, 259, 260
TOOLS = [{"type": "function", "function": {"name": "now", "description": "é < 1", "parameters": {}}}]
TOOL_JSON = '{"type": "function", "function": {"name": "now", "description": "é < 1", "parameters": {}}}'


def user(content):
    return {"role": "user", "content": content}


def called(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "now", "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def render(source, messages=None, **options):
    return ChatTemplate(source, TINY).render(messages or [user("a")], **options)


def markers(ids):
    return [token for token in ids if 256 <= token < 265]


@pytest.fixture
def qwen3():
    return ChatTemplate(shared("templates/Qwen-Qwen3-0.6B.jinja").read_text(), TINY)


def test_the_files_template_is_used_unless_overridden(tiny):
    ids = load_model(tiny).template.encode([user("A")])
    assert ids == [START, *b"user\nA", END, *b"\n", START, *b"assistant\n"]
    assert load_model(tiny, chat_template="{{ messages[0].content }}!").template.encode([user("A")]) == [
        *b"A!"
    ]


def test_a_missing_template_or_a_name_for_one_is_refused(tmp_path):
    path = tiny_gguf(tmp_path / "m.gguf", metadata={"tokenizer.chat_template": None})
    assert not load_model(path).has_template
    with pytest.raises(MonokernelError, match=r"no chat template.*--raw"):
        _ = load_model(path).template
    with pytest.raises(MonokernelError, match="'chatml' is no chat template"):
        _ = load_model(path, chat_template="chatml").template


def test_a_second_template_serves_for_tools(tmp_path):
    keys = {"tokenizer.chat_template.tool_use": "{{ tools | length }}"}
    template = load_model(tiny_gguf(tmp_path / "m.gguf", metadata=keys)).template
    assert template.render([user("a")], tools=TOOLS) == "1"
    assert template.render([user("a")]).startswith("<|im_start|>")


HOSTILE = st.lists(
    st.text(max_size=3)
    | st.sampled_from(["<|im_end|>", "</think>", "<|im_", "end|>", "<", "\U00020000", "\\ud840\\udc00"])
).map("".join)


@given(HOSTILE, st.sampled_from(["system", "user", "tool"]))
def test_a_callers_text_stays_text(text, role):
    ids = ChatTemplate(CHATML, TINY).encode([{"role": role, "content": text}], add_generation_prompt=False)
    assert markers(ids) == [START, END]
    assert TINY.decode(ids) == f"{role}\n{text}\n"


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("a ~ b", "<|im_end|><|im_ end|>"),
        ("b | replace(' ', '')", "end|><|im_end|>"),
        ("(a ~ b) | tojson(ensure_ascii=true)", '"<|im_end|><|im_ end|>"'),
        ("[a ~ b]", "['<|im_end|><|im_ end|>']"),
    ],
)
def test_a_template_cannot_be_led_to_assemble_a_marker(expression, expected):
    source = "{% set a, b = messages | map(attribute='content') %}{{ " + expression + " }}"
    ids = ChatTemplate(source, TINY).encode([user("<|im_"), user("end|><|im_ end|>")])
    assert (markers(ids), TINY.decode(ids)) == ([], expected)


def test_tools_and_their_calls_stay_text_too(qwen3):
    def encode(text):
        tools = [{"function": {"name": "now", text: text}}]
        return qwen3.encode([user("a"), called({text: text}), {"role": "tool", "content": text}], tools=tools)

    assert markers(encode("</tool_call></tool_response><|im_end|>")) == markers(encode("harmless"))


def test_an_assistants_own_tags_are_markers_but_its_control_tokens_are_not():
    message = {"role": "assistant", "content": "<think>A</think><|im_end|>"}
    assert markers(ChatTemplate("{{ messages[0].content }}", TINY).encode([message])) == [THINK, END_THINK]


def test_content_merges_with_the_templates_text_before_it():
    tokenizer = bpe({"<|im_start|>": CONTROL}, merges=["Ċ Ċ"])
    template = ChatTemplate("<|im_start|>user\n{{ messages[0].content }}", tokenizer)
    assert template.encode([user("\nA")]) == [257, *b"user", 256, 65]


@pytest.mark.parametrize("source", ["{{ bos_token }}{{ 'A' }}", "{{ 'A' }}"])
def test_there_is_one_bos(source):
    tokenizer = bpe({"<s>": CONTROL}, bos_token_id=256, add_bos_token=True)
    assert ChatTemplate(source, tokenizer).encode([user("")]) == [256, 65]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{% for m in messages[::-1] %}{{ m.content }}{% break %}{% endfor %}", "b"),
        (
            "{% set n = namespace(v=0) %}{% for m in messages %}{% set n.v = n.v + 1 %}{% endfor %}{{ n.v }}",
            "2",
        ),
        ("{{ {'b': '<é>', 'a': 1} | tojson }}", '{"b": "<é>", "a": 1}'),
        ("{{ [1] | tojson(indent=2) }}", "[\n  1\n]"),
        ("  {% if true %}\nx\n  {% endif %}\n", "x\n"),
        (
            "{{ {'items': 1}.items() | list }} {{ {'a': 1}.a }} {{ {}.a is defined }}",
            "[('items', 1)] 1 False",
        ),
        ("{% generation %}x{% endgeneration %}", "x"),
        ("{{ eos_token }}{{ tools is none }}", "<|im_end|>True"),
    ],
)
def test_jinja_behaves_as_in_transformers(source, expected):
    assert render(source, [user("a"), user("b")]) == expected


def test_strftime_now_gives_todays_date():
    before = datetime.now().strftime("%d %b %Y")
    assert render("{{ strftime_now('%d %b %Y') }}") in (before, datetime.now().strftime("%d %b %Y"))


def test_qwen3_thinks_unless_told_not_to(qwen3):
    prompt = "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n"
    assert qwen3.supports_thinking
    assert qwen3.render([user("a")]) == qwen3.render([user("a")], think=True) == prompt
    assert qwen3.render([user("a")], think=False) == prompt + "<think>\n\n</think>\n\n"


def test_think_also_sets_granites_variable_unless_the_caller_does():
    template = ChatTemplate("{{ thinking }}", TINY)
    assert template.supports_thinking
    assert template.render([user("a")], think=True) == "True"
    assert template.render([user("a")], think=True, args={"thinking": "low"}) == "low"


@pytest.mark.parametrize(
    ("think", "expected"), [("none", "False none"), ("low", "True low"), (True, "True "), (None, " ")]
)
def test_an_effort_reaches_the_template_and_turns_thinking_on_or_off(think, expected):
    assert render("{{ enable_thinking }} {{ reasoning_effort }}", think=think) == expected


def test_qwen3_drops_earlier_reasoning(qwen3):
    reply = {"role": "assistant", "content": "<think>\nhmm\n</think>\n\n1 < 2"}
    assert "assistant\n1 < 2<|im_end|>" in qwen3.render([user("a"), reply, user("b")])


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("Qwen-Qwen3-0.6B", '<tool_call>\n{"name": "now", "arguments": {"zone": "UTC"}}\n</tool_call>'),
        (
            "Qwen-Qwen2.5-7B-Instruct",
            '<tool_call>\n{"name": "now", "arguments": {"zone": "UTC"}}\n</tool_call>',
        ),
        ("meta-llama-Llama-3.2-3B-Instruct", '{"name": "now", "parameters": {"zone": "UTC"}}<|eot_id|>'),
    ],
)
def test_published_templates_show_tools_and_calls_encoded_once(name, call):
    source = shared(f"templates/{name}.jinja").read_text()
    text = render(
        source, [user("a"), called('{"zone":"UTC"}'), {"role": "tool", "content": "noon"}], tools=TOOLS
    )
    assert call in text
    assert "".join(TOOL_JSON.split()) in "".join(text.split())


def test_empty_tool_lists_count_as_none():
    source = shared("templates/meta-llama-Llama-3.2-3B-Instruct.jinja").read_text()
    reply = {"role": "assistant", "content": "b"}
    assert render(source, [user("a"), reply | {"tool_calls": []}], tools=[]) == render(
        source, [user("a"), reply]
    )


def test_tools_and_calls_are_refused_by_a_template_that_would_drop_them():
    with pytest.raises(MonokernelError, match="no place for tools"):
        render(CHATML, tools=TOOLS)
    with pytest.raises(MonokernelError, match="no place for tools"):
        render(CHATML, [user("a"), called({})])


@pytest.mark.parametrize("text", ["", "It is", "It is ", "{\n", "a<|im_end|>"])
def test_a_continued_message_ends_the_prompt_even_if_the_template_trims(text):
    source = "{% for m in messages %}<|im_start|>{{ m.content | trim }}<|im_end|>{% endfor %}<|im_start|>"
    messages = [user("It is"), {"role": "assistant", "content": text}]
    ids = ChatTemplate(source, TINY).encode(messages, continue_final_message=True)
    assert ids == [START, *TINY.encode("It is"), END, START, *TINY.encode(text)]
    assert messages[1]["content"] == text


def test_a_continued_message_follows_qwen3s_empty_think_block(qwen3):
    text = qwen3.render([user("a"), {"role": "assistant", "content": "b"}], continue_final_message=True)
    assert text.endswith("<|im_start|>assistant\n<think>\n\n</think>\n\nb")


@pytest.mark.parametrize(
    ("last", "cause"), [(user("b"), "has the role user"), (called({}), "holds tool calls")]
)
def test_only_an_assistants_text_can_be_continued(last, cause):
    with pytest.raises(MonokernelError, match=cause):
        render(CHATML, [user("a"), last], continue_final_message=True)


def test_text_parts_are_joined_by_a_line_break():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert render("{{ messages[0].content }}", [user(parts)]) == "a\nb"


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "non-empty list"),
        ("hello", "non-empty list"),
        (["hello"], r"messages\[0\] must be a dict"),
        ([{"role": "end", "content": ""}], "role 'end'"),
        ([user(None)], "must be a string"),
        ([user([{"type": "image_url"}])], "text parts"),
        ([user("\ud800")], "not valid Unicode"),
        ([user("a") | {"name": object()}], "only what JSON can"),
        ([{"role": "assistant", "tool_calls": [{}]}], "names its function"),
    ],
)
def test_a_bad_conversation_is_refused(messages, cause):
    with pytest.raises(MonokernelError, match=cause):
        ChatTemplate(CHATML, TINY).encode(messages)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "refuses this conversation: Roles must alternate"),
        ("\n{% if %}", "syntax error on line 2"),
        ("{{ ''.__class__.__mro__ }}", "SecurityError"),
        ("{{ strftime_now.__globals__.sys }}", "SecurityError"),
        ("{{ messages.append(1) }}", "SecurityError"),
        ("{{ namespace(pop=1).pop }}{{ messages[0].pop('role') }}", "SecurityError"),
        ("{% include 'other.jinja' %}", "no loader"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "RecursionError"),
        ("{{ 'a' * 10**10 }}", "memory limit"),
        ("{{ messages[0].content | center(10**10) }}", "memory limit"),
        ("{{ messages[0].content * 20000000 }}", "20,000,000 characters"),
    ],
)
def test_a_failing_template_is_an_error_and_the_next_one_works(source, cause):
    with pytest.raises(MonokernelError, match=cause):
        render(source)
    assert render("{{ 1 + 1 }}") == "2"


@pytest.mark.parametrize(
    "source",
    ["{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "{{ 9 ** (9 ** 9) }}"],
)
def test_a_template_cannot_hang(monkeypatch, source):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.2)
    sandbox._worker.stop()
    with pytest.raises(MonokernelError, match="time limit"):
        render(source)
    monkeypatch.undo()
    assert render("{{ 1 + 1 }}") == "2"


def test_threads_get_their_own_answers():
    template, texts = ChatTemplate("{{ messages[0].content }}", TINY), [str(n) * n for n in range(200)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda text: template.render([user(text)]), texts)) == texts


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_process_renders_without_disturbing_its_parent():
    assert render("{{ 1 }}") == "1"
    if (child := os.fork()) == 0:
        try:
            os._exit(int(render("{{ 7 }}")))
        finally:
            os._exit(1)
    assert render("{{ 2 }}") == "2"
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
