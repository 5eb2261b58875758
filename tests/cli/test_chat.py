import io
import json
import signal
import subprocess
from types import SimpleNamespace

import pytest

from monokernel.cli._text import read_lines
from tests.cli.processes import Terminal, start
from tests.models import tiny_gguf

CTRL_C, CTRL_D, UP, LEFT = "\x03", "\x04", "\x1b[A", "\x1b[D"


@pytest.fixture
def chat(tiny_model):
    return ("chat", "-m", tiny_model, "--device", "cpu")


def heard(device):
    """The messages in the device's last prompt. No test here sends a word that has a token of its own."""
    text = bytes(token if token < 256 else 0 for token in device.seen).decode()
    return [part.partition("\n")[2] for part in text.split("\0")[1::2]][:-1]


def questions(path):
    return [turn["messages"][0]["content"] for turn in json.loads(path.read_text())["turns"]]


def test_each_line_is_a_turn_and_only_replies_go_to_stdout(cli, chat, scripted):
    result = cli(*chat, "--system", "S", stdin='C:\\new\n\n/tmp\n"""\n/undo\n\nB\n"""\nlast')
    assert (result.exit_code, result.stdout) == (0, "Ok\n" * 4)
    assert heard(scripted) == ["S", "C:\\new", "Ok", "/tmp", "Ok", "/undo\n\nB", "Ok", "last"]
    assert [("cached" in line, "tokens/s" in line) for line in result.stderr.splitlines()] == [
        (False, True),
        *[(True, True)] * 3,
    ]


def test_stdin_at_its_end_is_a_quiet_exit(cli, chat):
    result = cli(*chat, stdin="")
    assert (result.exit_code, result.output) == (0, "")


def test_commands_take_turns_back_and_leave(cli, chat, scripted):
    result = cli(*chat, "--system", "S", stdin="/undo\n1\n/clear\n2\n3\n/undo\n/help\n4\n/exit\n5\n")
    assert (heard(scripted), result.stdout) == (["S", "2", "Ok", "4"], "Ok\n" * 4)


def test_a_full_context_drops_the_oldest_turns_and_says_so(cli, chat, scripted):
    result = cli(*chat, "--system", "S", "-c", 128, stdin="".join(f"{n}\n" for n in range(20)))
    assert (result.stdout, "dropped the oldest" in result.stderr) == ("Ok\n" * 20, True)
    assert (heard(scripted)[0], heard(scripted)[-3:]) == ("S", ["18", "Ok", "19"])


def test_a_message_that_can_never_fit_costs_no_history(cli, chat, scripted, tmp_path):
    result = cli(*chat, "-c", 128, "--session", tmp_path / "s", stdin=f"1\n{'x' * 200}\n2\n")
    assert (result.exit_code, "holds 128" in result.stderr, questions(tmp_path / "s")) == (1, True, ["1"])


def test_a_chat_goes_on_from_its_file(cli, refusal, chat, scripted, tmp_path):
    command = (*chat, "--session", tmp_path / "s")
    cli(*command, "--system", "S", stdin="1\n")
    assert "another system message" in refusal(*command, "--system", "T", stdin="2\n")
    cli(*command, stdin="3\n")
    assert heard(scripted) == ["S", "1", "Ok", "3"]


def test_a_second_chat_on_a_file_is_refused_until_the_first_has_died(cli, refusal, chat, scripted, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "s")
    with start(*chat, "-n", 1, "--session", tmp_path / "s", stdin=subprocess.PIPE) as first:
        first.stdin.write(b"1\n/help\n")
        first.stdin.flush()
        assert any(b"/undo" in line for line in first.stderr)
        assert "in use by another chat" in refusal(*chat, "--session", tmp_path / "link", stdin="2\n")
        first.send_signal(signal.SIGKILL)
        first.wait(60)
    cli(*chat, "--session", tmp_path / "s", stdin="3\n")
    assert questions(tmp_path / "s") == ["1", "3"]
    assert sorted(file.name for file in tmp_path.iterdir()) == ["link", "s"]


def test_a_file_that_is_no_session_is_left_alone(refusal, chat, tmp_path):
    (tmp_path / "notes").write_text("mine")
    assert "not a saved session" in refusal(*chat, "--session", tmp_path / "notes", stdin="1\n")
    assert (tmp_path / "notes").read_text() == "mine"


def test_a_model_with_no_template_is_refused_before_any_message(refusal, chat, tmp_path):
    path = tiny_gguf(tmp_path / "m.gguf", metadata={"tokenizer.chat_template": None})
    assert "no chat template" in refusal(*chat, "-m", path, stdin="")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_lines_that_arrive_a_byte_at_a_time_are_what_their_author_typed(monkeypatch, encoding, newline):
    data = io.BytesIO("\ufeffCafé ☕\n\nB\n".replace("\n", newline).encode(encoding))

    class Trickle(io.RawIOBase):
        def readable(self):
            return True

        def readinto(self, buffer):
            return data.readinto(buffer[:1])

    monkeypatch.setattr("sys.stdin", SimpleNamespace(buffer=io.BufferedReader(Trickle())))
    assert list(read_lines()) == ["Café ☕", "", "B"]


def test_an_unmarked_encoding_must_be_named(cli, refusal, chat, scripted):
    assert "not valid UTF-8" in refusal(*chat, stdin=b"Caf\xe9\n")
    cli(*chat, "--encoding", "cp1252", stdin=b"Caf\xe9\n")
    assert heard(scripted) == ["Café"]


def test_a_closed_stdout_is_a_quiet_exit(chat):
    with start(*chat, "--temp", 2, "--ignore-eos", stdin=subprocess.PIPE) as process:
        process.stdin.write(b"hi\n")
        process.stdin.flush()
        assert process.stdout.read(1)
        process.stdout.close()
        assert (process.stderr.read(), process.wait(60)) == (b"", 0)


def test_at_a_terminal_lines_are_edited_and_ctrl_c_stops_only_the_reply(chat, tmp_path):
    pytest.importorskip("readline")
    endless = ("-c", 100_000, "--ignore-eos", "-l", "126+1000", "--session", tmp_path / "s")
    with Terminal(*chat, *endless) as terminal:
        for keys in (f"hllo{LEFT * 3}e\n", f"{UP}!\n"):
            terminal.until("> ")
            terminal.type(keys)
            terminal.until("~~~")
            terminal.type(CTRL_C)
            terminal.until("ended by cancelled")
        terminal.until("> ")
        terminal.type(CTRL_D)
        assert terminal.process.wait(60) == 0
    assert questions(tmp_path / "s") == ["hello", "hello!"]
