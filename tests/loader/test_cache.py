import sys

import pytest

from monokernel.cache import cache_dir, replacing, write_atomically
from monokernel.errors import MonokernelError
from monokernel.progress import notice, progress


def test_the_environment_moves_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    monkeypatch.setenv("MONOKERNEL_CACHE", str(tmp_path / "mine"))
    assert cache_dir() == tmp_path / "mine"
    monkeypatch.delenv("MONOKERNEL_CACHE")
    assert cache_dir() == tmp_path / "xdg" / "monokernel"


def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(tmp_path):
    write_atomically(path := tmp_path / "new" / "file", b"old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as temporary:
        temporary.write_bytes(b"half")
        raise KeyboardInterrupt
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]


def test_a_link_is_written_through(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "target")
    write_atomically(tmp_path / "link", b"data")
    assert (tmp_path / "target").read_bytes() == b"data"


def test_a_failed_write_names_the_way_out():
    cache_dir().write_text("a file")
    with pytest.raises(MonokernelError, match=r"Cannot write.*MONOKERNEL_CACHE"):
        write_atomically(cache_dir() / "file", b"")


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_goes_to_stderr_and_leaves_stdout_alone(capsys, monkeypatch, terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    monkeypatch.setenv("TERM", "xterm")
    with progress("Packing [a]", total=2) as advance:
        advance()
        print("result")
    notice("Done")
    out, err = capsys.readouterr()
    assert out == "result\n"
    assert "Packing [a]" in err
    assert err.endswith("Done\n")
    assert ("50%" in err) == terminal
