"""`/tokenize`, `/detokenize`, `/infill` and a completion's suffix, in llama-server's layout."""

import json

import openai
import pytest

from monokernel.loader.synthetic.shapes import Shape
from monokernel.loader.text.vocabulary import TokenType
from tests.models import tiny_gguf
from tests.runtime.scripted import ScriptedEngine
from tests.runtime.server.harness import on_a_thread

GAP = {"input_prefix": "def_f(", "input_suffix": "):"}


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    values = Shape().values()
    tokens, types = values["tokenizer.ggml.tokens"].load(), values["tokenizer.ggml.token_type"]
    names = ["fim_prefix", "fim_suffix", "fim_middle", "fim_pad", "repo_name", "file_sep"]
    tokens[-6:], types[-6:] = [f"<|{name}|>" for name in names], TokenType.CONTROL
    changes = {"tokens": tokens, "token_type": types, "add_bos_token": True, "bos_token_id": 257}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    engine = ScriptedEngine(tiny_gguf(tmp_path_factory.mktemp("coder") / "m.gguf", metadata=metadata), 128)
    with on_a_thread(engine) as clients:
        clients.engine, clients.bos = engine, tokens[257]
        yield clients


def post(clients, path, **body):
    return clients.http.post(path, content=json.dumps(body)).json()


def shown(clients):
    return clients.engine.spell(clients.engine.fake.seen)


def test_tokenize_reads_control_tokens_and_adds_no_bos_unless_told_otherwise(coder):
    end = coder.engine.tokenizer.token_id("<|im_end|>")
    assert post(coder, "/tokenize", content="a<|im_end|>") == {"tokens": [97, end]}
    plain = post(coder, "/tokenize", content="a<|im_end|>", parse_special=False, add_special=True)
    assert plain == {"tokens": [257, *b"a<|im_end|>"]}
    assert post(coder, "/tokenize") == {"tokens": []}
    pieces = post(coder, "/tokenize", content="aé", with_pieces=True)["tokens"]
    assert pieces == [{"id": 97, "piece": "a"}, {"id": 195, "piece": [195]}, {"id": 169, "piece": [169]}]


def test_detokenize_spells_all_that_tokenize_read_whatever_the_context(coder):
    text = " é🦩<|im_end|>" * 50
    assert post(coder, "/detokenize", **post(coder, "/tokenize", content=text)) == {"content": text}


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/tokenize", {"content": "\ud800"}, "surrogate"),
        ("/tokenize", {"prompt": "a"}, "as content"),
        ("/detokenize", {"tokens": [1, 9999]}, "9999 is not a token id"),
        ("/detokenize", {"tokens": [True]}, "tokens[0] must be an integer"),
        ("/infill", {"input_prefix": "a"}, "input_suffix is missing"),
        ("/infill", GAP | {"input_extra": [{"filename": "a"}]}, "input_extra[0].text is missing"),
        ("/infill", GAP | {"input_prefix": "a" * 200, "stream": True}, "exceed the 128 tokens"),
        ("/infill", GAP | {"input_suffix": "\ud800"}, "surrogate"),
        ("/v1/completions", {"prompt": [9999], "suffix": "a"}, "9999"),
        ("/v1/completions", {"prompt": "a", "suffix": "a", "echo": True}, "echo with a suffix"),
    ],
)
def test_bad_input_is_named(coder, path, body, cause):
    error = post(coder, path, **body)["error"]
    assert cause in error["message"].replace("9,999", "9999") and error["type"] == "invalid_request_error"


def test_a_suffix_makes_a_fill_in_prompt_whose_texts_stay_text_and_a_pad_ends_the_reply(coder):
    engine = coder.engine.say("x<|fim_pad|>y")
    (choice,) = coder.complete("a<|fim_middle|>", suffix="b").choices
    assert (choice.text, choice.finish_reason) == ("x", "stop")
    assert shown(coder) == coder.bos + "<|fim_prefix|>a<|fim_middle|><|fim_suffix|>b<|fim_middle|>"
    assert len(engine.fake.seen) == 4 + len("a<|fim_middle|>b")


def test_a_model_without_fill_in_tokens_says_so(scripted):
    with pytest.raises(openai.BadRequestError, match="no fill-in tokens"):
        scripted.complete("a", suffix="b")
    assert "no fill-in tokens" in post(scripted, "/infill", **GAP)["error"]["message"]


def test_infill_lays_out_other_files_and_leaves_out_the_first_that_do_not_fit(coder):
    coder.engine.say("x,_y\n")
    files = [{"filename": "a.py", "text": "A" * 60}, {"text": "B"}]
    reply = post(coder, "/infill", **GAP, input_extra=files, prompt="w", n_predict=8, return_tokens=True)
    head, gap = coder.bos + "<|repo_name|>myproject\n", "<|fim_prefix|>def_f(w<|fim_suffix|>):<|fim_middle|>"
    rest = "<|file_sep|>tmp\nB<|file_sep|>filename\n" + gap
    assert shown(coder) == head + "<|file_sep|>a.py\n" + "A" * 60 + rest
    expected = {"content": "x,_y\n", "tokens": list(b"x,_y\n"), "stop": True, "stop_type": "eos"}
    expected |= {"truncated": False, "has_new_line": True, "tokens_predicted": 5, "tokens_evaluated": 106}
    assert {name: reply[name] for name in expected} == expected

    reply = post(coder, "/infill", **GAP, input_extra=files, prompt="w", n_predict=30, stop=[","])
    assert shown(coder) == head + rest
    assert [reply[name] for name in ("content", "truncated", "stop_type", "stopping_word")] == [
        "x",
        True,
        "word",
        ",",
    ]


def test_a_huge_text_around_a_gap_is_never_tokenized_whole(coder, monkeypatch):
    tokenizer, sizes, huge = coder.engine.say("x").tokenizer, [], "ab" * 100_000
    encode = tokenizer._encode_stretch
    monkeypatch.setattr(tokenizer, "_encode_stretch", lambda text: sizes.append(len(text)) or encode(text))
    reply = post(coder, "/infill", **GAP, input_extra=[{"text": huge}, {"text": "B"}])
    assert reply["truncated"] and "tmp\nB" in shown(coder)
    for reply in (
        post(coder, "/infill", input_prefix=huge, input_suffix=""),
        post(coder, "/v1/completions", prompt="a", suffix=huge),
    ):
        assert reply["error"]["code"] == "context_length_exceeded"
    assert sum(sizes) < 20_000


def test_a_streamed_infill_ends_with_an_event_that_says_stop(coder):
    coder.engine.say("x,_y")
    text = coder.http.post("/infill", json=GAP | {"stream": True, "n_predict": 3}).text
    *pieces, last = [json.loads(event.removeprefix("data: ")) for event in text.split("\n\n")[:-1]]
    assert ("".join(piece["content"] for piece in pieces), {piece["stop"] for piece in pieces}) == (
        "x,_",
        {False},
    )
    assert (last["content"], last["stop"], last["stop_type"], last["timings"]["predicted_n"]) == (
        "",
        True,
        "limit",
        3,
    )
