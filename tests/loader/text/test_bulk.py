import pytest

from monokernel.errors import MonokernelError, PromptTooLongError
from monokernel.loader.text import bulk, sandbox
from monokernel.loader.text import template as template_module
from monokernel.loader.text.template import ChatTemplate
from tests.loader.text.test_dialect import CALLS, SAY, calls, each, said
from tests.loader.text.test_template import user
from tests.loader.text.test_tokenizer import TINY, bpe, published

TEXT = "x" * 2_000_000
TOOL = {"function": {"name": "now", "parameters": {"enum": list(range(100))}}}


@pytest.fixture(scope="module")
def template():
    return ChatTemplate(each(SAY + CALLS), TINY)


@pytest.mark.parametrize(
    ("messages", "options", "cause"),
    [
        ([user("a")] * 100_000, {}, "more than 20,000 messages"),
        ([user("a")], {"tools": [TOOL] * 4000}, "more than 200,000 JSON values"),
        ([user([{"text": "a"}] * 300_000)], {}, "JSON values"),
        ([calls({"name": "now", "arguments": "[" + "1," * 300_000})], {}, "JSON values"),
        ([user("a")], {"args": {"documents": [0] * 300_000}}, "JSON values"),
        ([user(TEXT), user("a")], {}, "at least .* tokens, but the context holds 8,192"),
        ([user([{"text": TEXT}])], {}, "holds 8,192"),
        ([calls({"name": "now", "arguments": TEXT}), user("a")], {}, "holds 8,192"),
        ([user("a")], {"tools": [{"name": "now", "description": TEXT}]}, "holds 8,192"),
        ([said("assistant", TEXT)] * 9, {}, "more than 16,777,216 characters"),
    ],
)
def test_bulk_is_refused_before_it_is_copied(template, monkeypatch, messages, options, cause):
    monkeypatch.delattr(template_module, "normalise_messages")
    with pytest.raises(PromptTooLongError, match=cause):
        template.encode(messages, room=8192, **options)


@pytest.mark.parametrize("text", ["word " * 200_000, "w" * 1_000_000], ids=["words", "one word"])
@pytest.mark.parametrize("role", ["user", "assistant"])
def test_only_the_start_of_what_cannot_fit_is_tokenized(monkeypatch, text, role):
    tokenizer, read = published("llama-spm"), []
    ids = tokenizer._recent.ids
    monkeypatch.setattr(tokenizer._recent, "ids", lambda text: read.append(len(text)) or ids(text))
    with pytest.raises(PromptTooLongError, match=r"at least .* tokens, but the context holds 2,048"):
        ChatTemplate(each(SAY), tokenizer).encode([said(role, text), user("a")], room=2048)
    assert 0 < sum(read) < 30_000


def test_one_long_word_is_not_tokenized_whole_even_for_a_large_context():
    with pytest.raises(PromptTooLongError, match="1,000,000 characters, and so at least 133,120 tokens"):
        bulk.check_texts(["#" * 1_000_000], 131_072, TINY.encode)


def test_a_long_text_of_long_tokens_that_just_fits_is_not_refused():
    tokenizer = bpe(merges=[f"{'-' * 2**n} {'-' * 2**n}" for n in range(7)])
    # Each slice but the first starts inside a token of 128 dashes.
    messages = [user("a" + "-" * 128 * 2000)]
    assert len(ChatTemplate("{{ messages[0].content }}", tokenizer).encode(messages, room=2001)) == 2001


def test_too_many_tools_are_refused(template):
    with pytest.raises(PromptTooLongError, match="more than 4,096 tools"):
        template.encode([user("a")], tools=[{"name": "now"}] * 4097)


def test_long_reasoning_that_the_template_drops_is_no_reason_to_refuse(template):
    messages = [user("a"), said("assistant", "b", reasoning_content=TEXT), user("c")]
    assert TINY.decode(template.encode(messages, room=64)) == "user:a;assistant:b;user:c;"


def test_a_value_that_holds_itself_is_refused(template):
    tool = {"name": "now"}
    tool["parameters"] = tool
    with pytest.raises(MonokernelError, match=f"at most {bulk.MAX_DEPTH} deep"):
        template.encode([user("a")], tools=[tool])


def test_a_long_conversation_does_not_wait_for_the_process_of_the_short_ones(template):
    template.render([user("a")])
    with sandbox._worker._lock:
        assert template.render([user("a")] * 501) == "user:a;" * 501
