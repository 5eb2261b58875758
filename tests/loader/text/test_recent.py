"""Blocks, the memory of recent text and the template's short cuts change no id."""

import gc
import itertools
import json
import random
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment

from monokernel.loader.text import recent
from monokernel.loader.text.pre_tokenizers import PRE_TOKENIZERS
from monokernel.loader.text.template import ChatTemplate
from monokernel.loader.text.vocabulary import BYTE_CHARACTERS
from tests.loader.oracles import shared
from tests.loader.text.test_tokenizer import ADDED, CONTROL, NORMAL, bpe, make, published
from tests.runtime.scripted import LLAMA3, QWEN2, QWEN3

#: What the pre-tokenizers' patterns tell apart.
BITS = [*"    \n\n\r\taAsé字7٣_.'/<▁\u0301\u00a0\u3000\x1c🦩", "'s", "'LL", "123", " the", "  "]
MARKERS = [
    *("<|im_start|>", "<|im_end|>", "<think>", "</think>", "<tool_call>", "</tool_call>"),
    *("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
]


def noise(rng, most=40):
    return "".join(rng.choices(BITS, k=rng.randrange(most)))


def eager(pre, extra=None):
    """Any two bytes of BITS merge, so that a word that is cut elsewhere shows in the ids."""
    letters = [BYTE_CHARACTERS[byte] for byte in sorted(set("".join(BITS).encode()))]
    merges = [f"{a} {b}" for a, b in itertools.product(letters, repeat=2)]
    random.Random(0).shuffle(merges)
    return bpe(extra, merges, pre)


def whole(tokenizer, text):
    """One call of the library, or one run of SentencePiece's merges."""
    if hasattr(words := tokenizer._words, "library"):
        return words.library().encode(text).ids
    symbols = words._merge(f" {text}".replace(" ", "▁")) if text else []
    return [token for symbol in symbols for token in words._spell(symbol)]


@pytest.fixture
def short_blocks(monkeypatch):
    monkeypatch.setattr("monokernel.loader.text.tokenizer._BLOCK", 1)


@pytest.mark.parametrize("name", [*PRE_TOKENIZERS, "llama-spm"])
def test_blocks_join_to_the_ids_of_the_whole(short_blocks, name):
    tokenizer, rng = eager(name) if name in PRE_TOKENIZERS else published(name), random.Random(1)
    for text in (noise(rng, 60) for _ in range(150)):
        assert tokenizer.encode(text) == whole(tokenizer, text), text


def test_no_block_ends_inside_an_added_word_or_a_piece_that_joins_two_words(short_blocks):
    assert bpe({"b c": ADDED}).encode("aab c") == [97, 97, 256]
    tokens = ["▁", "a", "b", "b▁"]
    assert make(tokens, [NORMAL] * 4, model="llama").encode("ab a") == [0, 1, 3, 1]


@pytest.mark.parametrize(
    "name", [QWEN3, *(pytest.param(name, marks=pytest.mark.slow) for name in (QWEN2, LLAMA3))]
)
def test_a_history_that_grows_and_is_edited_has_the_ids_that_plain_jinja_and_the_library_give(
    short_blocks, name
):
    source, rng = shared(f"templates/{name}.jinja").read_text(), random.Random(2)
    tokenizer = eager("qwen2", dict.fromkeys(MARKERS, CONTROL))
    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    jinja.filters["tojson"] = lambda value, indent=None: json.dumps(value, ensure_ascii=False, indent=indent)
    ours, plain = ChatTemplate(source, tokenizer), jinja.from_string(source)
    tools = [{"type": "function", "function": {"name": "now", "description": noise(rng)}}]
    messages = [{"role": "system", "content": noise(rng)}, {"role": "user", "content": noise(rng)}]
    for _ in range(12):
        call = {"type": "function", "function": {"name": "now", "arguments": {"items": noise(rng)}}}
        replies = [
            {"content": noise(rng)},
            {"content": f"<think>{noise(rng)}</think>{noise(rng)}"},
            {"content": noise(rng), "reasoning_content": noise(rng), "tool_calls": [call]},
        ]
        messages.append({"role": "assistant"} | rng.choice(replies))
        messages.append({"role": rng.choice(["user", "tool"]), "content": noise(rng)})
        rng.choice(messages)["content"] += noise(rng, 3)
        text = plain.render(messages=messages, tools=tools, add_generation_prompt=True, date_string="today")
        parts = (whole(tokenizer, p) if isinstance(p, str) else [p] for p in tokenizer.split_markers(text))
        assert ours.encode(messages, tools=tools, args={"date_string": "today"}) == [*itertools.chain(*parts)]


@pytest.fixture
def memory(monkeypatch):
    """Room for about ten texts of 1,000 characters. `asked` lists those that had to be encoded."""
    monkeypatch.setattr(recent, "MAX_BYTES", 100_000)
    asked = []
    memory = recent.RecentTexts(lambda text: asked.append(text[0]) or list(text.encode()), 256)
    memory.asked = asked
    return memory


def test_the_text_that_was_least_recently_used_is_forgotten_first(memory):
    others = "bcdefghijklmnopqrstuvwxyz"
    for letter in "a" + "a".join(others) + "azb":
        memory.ids(letter * 1000)
    assert "".join(memory.asked) == f"a{others}b"


@pytest.mark.parametrize("length", [4, 1000, 20_000])
def test_the_memory_keeps_to_its_bound(memory, length):
    tracemalloc.start()
    try:
        for number in range(100_000 // (length + 20)):
            memory.ids(str(number).ljust(length))
            memory.asked.clear()
        gc.collect()  # It empties the interpreter's own store of freed tuples.
        assert tracemalloc.get_traced_memory()[0] < 1.2 * recent.MAX_BYTES
    finally:
        tracemalloc.stop()


def test_threads_that_evict_each_others_texts_get_their_own_ids(memory):
    texts = [str(number % 30) * 500 for number in range(400)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(memory.ids, texts)) == [tuple(text.encode()) for text in texts]


def test_other_threads_run_while_the_library_tokenizes():
    tokenizer, go, ran = bpe(), threading.Event(), threading.Event()
    threading.Thread(target=lambda: go.wait() and ran.set()).start()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # Only a call that releases the GIL lets the thread run.
    try:
        go.set()
        assert any(tokenizer.encode(f"{number}" * 500) and ran.is_set() for number in range(5000))
    finally:
        sys.setswitchinterval(interval)
