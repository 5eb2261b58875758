import json
import os
import signal

import pytest

from monokernel import Engine, SamplingParams
from monokernel.cli._text import notice_unread_stdin
from tests.cli.processes import start
from tests.models import tiny_gguf

TYPED = "Café ☕\nC:\\new\\table"


@pytest.fixture
def generate(tiny_model):
    return ("generate", "-m", tiny_model, "--device", "cpu", "--temp", 0, "-n", 6, "--ignore-eos")


@pytest.fixture
def prompts(monkeypatch):
    """The prompts that reach the engine."""
    seen, original = [], Engine.generate

    def spy(self, prompt, *arguments, **options):
        seen.append(prompt)
        return original(self, prompt, *arguments, **options)

    monkeypatch.setattr(Engine, "generate", spy)
    return seen


def test_only_the_reply_goes_to_stdout(cli, cli_json, generate):
    result, completion = cli(*generate, "hi"), cli_json(*generate, "--json", "hi")
    assert result.stdout.removesuffix("\n") == completion["text"].removesuffix("\n")
    assert "6 generated" in result.stderr
    assert completion.keys() >= {
        *("text", "token_ids", "reasoning", "tool_calls", "finish_reason"),
        *("prompt_tokens", "cached_tokens", "steps", "device", "timings"),
    }


def test_the_sampling_options_reach_the_engine(cli_json, generate, tiny_model):
    options = ("--temp", 3, "--top-k", 50, "--top-p", 0.7, "--min-p", 0.01, "-s", 5, "-n", 20, "--burst", 3)
    params = SamplingParams(
        temperature=3, top_k=50, top_p=0.7, min_p=0.01, seed=5, max_tokens=20, ignore_eos=True
    )
    with Engine(tiny_model, device="cpu") as engine:
        expected = engine.generate("hi", params).result()
    assert cli_json(*generate, *options, "--raw", "--json", "hi")["token_ids"] == expected.token_ids
    stop = next(character for character in expected.text[2:] if character.isalnum())
    stopped = cli_json(*generate, *options, "--stop", "never", "--stop", stop, "--raw", "--json", "hi")
    assert (stopped["text"], stopped["finish_reason"]) == (expected.text.partition(stop)[0], "stop")


def test_penalties_and_drafting_options_reach_the_device(cli, generate, scripted, tmp_path):
    (tmp_path / "p").write_text("Ok")
    penalties = (
        "--repeat-penalty",
        1.5,
        "--repeat-last-n",
        9,
        "--presence-penalty",
        2,
        "--frequency-penalty",
        -1,
    )
    drafting = ("--speculate", "lookup", "--prediction", tmp_path / "p")
    assert cli(*generate, *penalties, *drafting, "-l", "7+.5", "-l", "8-3", "--raw", "x").exit_code == 0
    got = scripted.launches[0][0][-1].sampling
    assert (got.repeat_penalty, got.repeat_window, got.presence_penalty, got.frequency_penalty) == (
        1.5,
        9,
        2,
        -1,
    )
    assert (got.logit_bias, got.lookup, got.predicted) == (((7, 0.5), (8, -3)), True, True)


def test_json_has_the_log_probabilities_under_the_kv_type_asked_for(cli_json, generate, tiny_model):
    for kv_type in ("f16", "q8"):
        result = cli_json(*generate, "--kv-type", kv_type, "--logprobs", 2, "--raw", "--json", "x")
        with Engine(tiny_model, device="cpu", kv_type=kv_type) as engine:
            expected = engine.log_probs([*b"x", *result["token_ids"]])
        assert [entry["logprob"] for entry in result["logprobs"]] == pytest.approx(expected, abs=5e-3)
        assert [entry["top"][0][0] for entry in result["logprobs"]] == result["token_ids"]


def test_reasoning_goes_to_stderr(cli, generate, scripted):
    scripted.script = [259, *b"Hm", 260, *b"Ok"]
    result = cli(*generate, "hi")
    assert (result.stdout, result.stderr[:3]) == ("Ok\n", "Hm\n")


def test_the_prompt_is_taken_literally_from_an_argument_or_stdin(cli, generate, prompts):
    cli(*generate, "--raw", TYPED)
    cli(*generate, "--raw", stdin=TYPED + "\n")
    cli(*generate, "--system", "Be brief.", "-f", "-", stdin=TYPED)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": TYPED}]
    assert prompts == [TYPED, TYPED, messages]


def test_a_file_and_an_argument_make_one_prompt(cli, generate, prompts):
    result = cli(*generate, "-f", "-", "Who wrote it?", stdin="A text.\n")
    assert (prompts, "not read" in result.stderr) == (
        [[{"role": "user", "content": "A text.\n\nWho wrote it?"}]],
        False,
    )


def test_piped_text_that_goes_unread_gets_a_notice(cli, generate, prompts, tiny_model, tmp_path):
    (tmp_path / "p").write_text("hi")
    assert "not read. To send it with PROMPT, add -f -" in cli(*generate, "--raw", "hi", stdin="text").stderr
    assert "not read" in cli(*generate, "--raw", "-f", tmp_path / "p", stdin="text").stderr
    assert "not read" not in cli(*generate, "--raw", "hi", "--prediction", "-", stdin="text").stderr
    assert "not read" in cli("tokenize", "-m", tiny_model, "hi", stdin="text").stderr
    assert prompts == ["hi"] * 3


@pytest.mark.parametrize(
    ("data", "ended", "told"), [(b"x", True, True), (b"", False, True), (b"", True, False)]
)
def test_a_pipe_is_neither_read_nor_waited_for(monkeypatch, capsys, data, ended, told):
    reading, writing = os.pipe()
    with open(reading) as stdin, open(writing, "wb", 0) as writer:
        writer.write(data)
        if ended:
            writer.close()
        monkeypatch.setattr("sys.stdin", stdin)
        notice_unread_stdin("")
        writer.close()
        assert ("not read" in capsys.readouterr().err, os.read(reading, 9)) == (told, data)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_prompt_file_gives_what_its_author_typed(cli, generate, prompts, tmp_path, encoding, newline):
    (tmp_path / "p").write_bytes(f"\ufeff{TYPED}\n".replace("\n", newline).encode(encoding))
    cli(*generate, "--raw", "-f", tmp_path / "p")
    assert prompts == [TYPED]


@pytest.mark.parametrize("text", ["+/v8 is UTF-7's mark", "ÿþ", "é", "Ã©", "\x1b$B"])
def test_a_file_in_utf8_is_never_taken_for_another_encoding(cli, generate, prompts, tmp_path, text):
    (tmp_path / "p").write_bytes(text.encode())
    cli(*generate, "--raw", "-f", tmp_path / "p")
    assert prompts == [text]


@pytest.mark.parametrize(("encoding", "message"), [("cp1252", "not valid UTF-8"), ("utf-16-le", "UTF-16")])
def test_an_unmarked_encoding_must_be_named(cli, refusal, generate, prompts, tmp_path, encoding, message):
    (tmp_path / "p").write_bytes("Café".encode(encoding))
    assert message in refusal(*generate, "-f", tmp_path / "p")
    cli(*generate, "--raw", "-f", tmp_path / "p", "--encoding", encoding)
    assert prompts == ["Café"]


def test_a_template_override_sees_the_think_switch(cli_json, generate, tmp_path):
    template = "{{ messages[0].content }}{% if enable_thinking %}<think>{% endif %}"
    (tmp_path / "t.jinja").write_text(template)
    for override in (("--chat-template", template), ("--chat-template-file", tmp_path / "t.jinja")):
        for switch, length in (("--think", 2), ("--no-think", 1)):
            assert cli_json(*generate, *override, switch, "--json", "x")["prompt_tokens"] == length


def test_an_effort_reaches_the_template(cli, generate, scripted):
    cli(*generate, "--chat-template", "{{ reasoning_effort }}", "--think", "--reasoning-effort", "low", "x")
    assert bytes(list(scripted.seen)) == b"low"


def test_an_unknown_pre_tokenizer_can_be_overridden(cli, refusal, generate, tmp_path):
    path = tiny_gguf(tmp_path / "m.gguf", metadata={"tokenizer.ggml.pre": "novel"})
    assert "--pre-tokenizer" in refusal(*generate, "-m", path, "hi")
    assert cli(*generate, "-m", path, "--pre-tokenizer", "qwen2", "hi").exit_code == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["hi", "-m", "absent.gguf"], "absent.gguf does not exist"),
        (["-f", "absent.txt"], "absent.txt cannot be read"),
        (["-f", "."], "cannot be read"),
        (["-f", "/dev/zero"], "limit of 64 MiB"),
        (["-f", "-", "--encoding", "klingon"], "no text encoding 'klingon'"),
        (["hi", "--reasoning-effort", "some"], "one of none, minimal"),
        (["hi", "--no-think", "--reasoning-effort", "low"], "--no-think contradicts"),
        (["hi", "--raw", "--reasoning-effort", "low"], "--raw"),
        (["hi", "-j", "{"], "--json-schema is not JSON"),
        (["hi", "-j", __file__], "use --json-schema-file"),
        (["hi", "-j", "null"], "must be a JSON object"),
        (["hi", "-jf", __file__], "test_generate.py is not JSON"),
        (["hi", "--grammar-file", "absent.gbnf"], "absent.gbnf cannot be read"),
        (["hi", "--regex", "a", "--grammar-file", "g"], "not --grammar-file and --regex"),
        (["hi", "--regex", "\udce9"], "--regex is not valid UTF-8"),
        (["hi", "--min-tokens", 7], "max_tokens allows only 6"),
        (["--grammar-file", "-"], "The prompt and --grammar-file cannot both come from stdin"),
        ([""], "empty"),
        (["\udce9"], "not valid UTF-8"),
        (["hi", "--temp", "hot"], "'hot'"),
        (["hi", "--temp", "nan"], "temperature"),
        (["hi", "--top-p", 2], "top_p"),
        (["hi", "--device", "tpu"], "no device 'tpu'"),
        (["hi", "--kv-type", "q4"], "--kv-type"),
        (["hi", "--speculate", "on"], "--speculate"),
        (["hi", "--repeat-penalty", 0], "repeat_penalty"),
        (["hi", "--logprobs", 1], "needs --json"),
        (["hi", "-l", "the+1"], "token id and a shift"),
        (["hi", "-l", "331-inf"], "0 to 330, not 331"),
        (["--prediction", "-"], "both come from stdin"),
        (["hi", "--raw", "--system", "x"], "--raw"),
        (["x" * 50, "--raw", "-c", 32], "50 tokens, but the context holds 32"),
    ],
)
def test_a_mistake_gets_a_message_that_names_it(refusal, generate, arguments, message):
    assert message in refusal(*generate, *arguments, stdin="hi")


def test_a_closed_stdout_is_a_quiet_exit(generate):
    with start(*generate, "--temp", 2, "-n", -1, "hi") as process:
        assert process.stdout.read(1)
        process.stdout.close()
        assert (process.stderr.read(), process.wait(60)) == (b"", 0)


def test_ctrl_c_ends_the_reply_without_a_traceback(generate):
    with start(*generate, "--temp", 2, "-n", -1, "-c", 100_000, "hi", PYTHONIOENCODING="ascii") as process:
        assert process.stdout.read(100)
        process.send_signal(signal.SIGINT)
        stderr = process.communicate(timeout=60)[1].decode()
    assert (process.returncode, "ended by cancelled" in stderr, "Traceback" in stderr) == (130, True, False)


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_without_a_gpu_auto_says_why_in_one_line_and_cuda_fails(generate, device):
    with start(*generate, "--device", device, "--json", "hi", CUDA_VISIBLE_DEVICES="") as process:
        stdout, stderr = process.communicate(timeout=60)
    (line,) = stderr.decode().splitlines()
    if device == "auto":
        assert (json.loads(stdout)["device"], process.returncode) == ("cpu", 0)
        assert "cpu reference device" in line
    else:
        assert (stdout, process.returncode, line[:6]) == (b"", 1, "Error:")
