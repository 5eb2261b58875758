import errno
import os
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from monokernel.cache import cache_dir, replacing, write_atomically
from monokernel.errors import MonokernelError
from monokernel.progress import notice, progress, progress_if_slow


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


def killed_while_writing(path, number):
    code = f"""
import signal, sys
from monokernel.cache import replacing
signal.signal(signal.SIGHUP, signal.SIG_DFL)
with replacing(sys.argv[1]) as temporary:
    temporary.write_bytes(b"half")
    signal.raise_signal({number:d})
"""
    assert subprocess.run([sys.executable, "-c", code, path]).returncode == -number


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_ends_the_process_but_leaves_only_the_old_file(tmp_path, number):
    (tmp_path / "file").write_bytes(b"old")
    killed_while_writing(tmp_path / "file", number)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_a_programs_own_signal_handler_stays_in_charge(tmp_path):
    heard = []
    usual = signal.signal(signal.SIGTERM, handler := lambda *_: heard.append(1))
    try:
        with replacing(tmp_path / "file"):
            signal.raise_signal(signal.SIGTERM)
    finally:
        assert signal.signal(signal.SIGTERM, usual) is handler
    assert (heard, os.listdir(tmp_path)) == ([1], ["file"])


@pytest.mark.parametrize("cached", [False, True])
def test_the_next_write_removes_what_a_killed_one_left(tmp_path, cached):
    folder = cache_dir() if cached else tmp_path
    killed_while_writing(folder / "a", signal.SIGKILL)
    write_atomically(folder / "b", b"")
    assert (os.listdir(folder) == ["b"]) == cached
    write_atomically(folder / "a", b"")
    assert sorted(os.listdir(folder)) == ["a", "b"]


@pytest.mark.parametrize("has_locks", [True, False])
def test_a_write_in_progress_is_not_taken_for_litter(tmp_path, monkeypatch, has_locks):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    if not has_locks:
        monkeypatch.setattr("fcntl.flock", refuse)
    with replacing(tmp_path / "file") as temporary:
        temporary.write_bytes(b"slow")
        write_atomically(tmp_path / "file", b"quick")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"slow"]


def test_threads_may_write_one_file_together(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: write_atomically(tmp_path / "file", bytes([n]) * 999), range(40)))
    assert [len(set(file.read_bytes())) for file in tmp_path.iterdir()] == [1]


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664, 0o444])
def test_a_file_keeps_its_mode_and_is_private_while_it_is_written(tmp_path, mode):
    (path := tmp_path / "file").touch()
    path.chmod(mode)
    os.utime(path, (1, 1))
    with replacing(path) as temporary:
        assert not temporary.stat().st_mode & 0o077
    assert (stat.S_IMODE(path.stat().st_mode), path.stat().st_mtime > 1) == (mode, True)


@pytest.mark.skipif(os.geteuid() != 0, reason="Only root can give a file to another user.")
def test_a_file_keeps_its_owner_and_group(tmp_path):
    (path := tmp_path / "file").touch()
    os.chown(path, 1234, 5678)
    write_atomically(path, b"")
    assert (path.stat().st_uid, path.stat().st_gid) == (1234, 5678)


def test_a_new_file_of_the_longest_name_gets_the_usual_mode(tmp_path):
    (tmp_path / "usual").touch()
    write_atomically(path := tmp_path / ("😀" * 63), b"")
    assert path.stat().st_mode == (tmp_path / "usual").stat().st_mode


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


@pytest.mark.parametrize(("seconds", "shown"), [(3600, ""), (0, "Uploading...\n")])
def test_work_that_is_usually_quick_shows_only_once_it_is_slow(capsys, seconds, shown):
    with progress_if_slow("Uploading", 2, seconds) as advance:
        advance()
        advance()
    assert capsys.readouterr() == ("", shown)
