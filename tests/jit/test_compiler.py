"""The compile cache, on a kernel that compiles at once."""

import os
import re
import sys
from dataclasses import replace

import pytest

from monokernel.errors import MonokernelError
from monokernel.jit import compiler
from monokernel.jit.compiler import Program, compile_programs
from monokernel.jit.header import kernel_header
from monokernel.jit.plan import make_plan
from monokernel.loader.synthetic.shapes import Shape
from monokernel.loader.synthetic.weights import random_weights
from monokernel.progress import line_by_line

PROGRAM = Program("small.cu", "constexpr int kSize = 1;", 90)
SOURCE = """
#include "config.cuh"
extern "C" __global__ void small(int* p) {
  int table[kSize];
  for (int i = 0; i < kSize; ++i) table[i] = p[i];
  *p = table[kSize > 1 ? p[1] : 0] + 1;
}
"""


@pytest.fixture
def files(tmp_path, monkeypatch):
    files = {"small.cu": SOURCE}
    monkeypatch.setattr(compiler, "sources", lambda: files)
    monkeypatch.setenv("MONOKERNEL_CACHE", str(tmp_path / "cache"))
    return files


@pytest.fixture
def build(files, capsys):
    """Returns the binary, and whether the user was told of a compilation."""

    def build_one(program=PROGRAM):
        (binary,) = compile_programs([program])
        return binary, "Compiling small.cu" in capsys.readouterr().err

    return build_one


def test_the_second_build_comes_from_the_cache(build):
    first, compiled = build()
    assert compiled and first.cubin.startswith(b"\x7fELF") and first.registers > 0
    assert build() == (first, False)


def sized(*sizes):
    return [replace(PROGRAM, config=f"constexpr int kSize = {size};") for size in sizes]


def test_a_command_logs_each_build_and_a_library_only_the_start(files, capsys):
    compile_programs(sized(1, 2))
    assert capsys.readouterr() == ("", "Compiling small.cu for sm_90...\n")
    with line_by_line():
        compile_programs(sized(2, 3, 4))
    out, err = capsys.readouterr()
    lines = (
        r"Compiling small\.cu for sm_90\.\.\.",
        *(rf"  {n} of 2 builds done after \d+ s" for n in (1, 2)),
    )
    assert not out and re.fullmatch("\n".join(lines) + "\n", err)


def test_a_terminal_shows_the_count_of_builds_and_a_clock(files, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    compile_programs(sized(1, 2))
    out, err = capsys.readouterr()
    assert not out and all(text in err for text in ("0 of 2 builds", "2 of 2 builds", "0:00:0"))


def test_idle_cores_compile_what_comes_later_but_a_cached_start_compiles_nothing(files, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(3))
    first, *later = sized(1, 2, 3, 4)
    for _ in range(2):
        assert compile_programs([first], [first, *later]) == compile_programs([first])
        assert [program.cache_path.exists() for program in later] == [True, True, False]


def test_a_stack_frame_is_reported(build):
    assert build()[0].stack_bytes == 0
    assert build(replace(PROGRAM, config="constexpr int kSize = 100;"))[0].stack_bytes >= 400


def test_whatever_shapes_the_binary_is_in_the_key(build, files, monkeypatch):
    build()
    assert build(replace(PROGRAM, arch=80))[1]
    assert build(replace(PROGRAM, config="constexpr int kSize = 2;"))[1]
    assert build(replace(PROGRAM, specific=True))[1]
    files |= {
        "small.cu": f'#include "outer.cuh"{SOURCE}',
        "outer.cuh": '#include "inner.cuh"',
        "inner.cuh": "",
    }
    assert build()[1]
    files["inner.cuh"] = "// It is included at one remove."
    assert build()[1]
    files["other.cuh"] = "// Nothing includes it."
    assert not build()[1]
    major, minor = compiler.nvrtc_version()
    monkeypatch.setattr(compiler, "nvrtc_version", lambda: (major, minor + 1))
    assert build()[1]


def test_the_weights_themselves_are_not_in_the_key():
    first, second = (make_plan(random_weights(Shape().config(), seed=seed), 90) for seed in (1, 2))
    assert kernel_header(first, 8) == kernel_header(second, 8) != kernel_header(first, 16)


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-100], lambda b: b[:-9] + b"\xa5" + b[-8:]])
def test_a_damaged_entry_is_compiled_again_and_mended(build, damage):
    first, _ = build()
    PROGRAM.cache_path.write_bytes(damage(PROGRAM.cache_path.read_bytes()))
    assert build() == (first, True)
    assert build() == (first, False)


def test_a_cache_that_cannot_be_written_costs_only_a_notice(files, tmp_path, capsys):
    (tmp_path / "cache").write_text("a file where the folder should be")
    assert compile_programs([PROGRAM])[0].cubin
    assert "compiled again next time" in capsys.readouterr().err


def test_a_failed_compilation_shows_the_log_and_caches_nothing(build):
    broken = replace(PROGRAM, config="")
    with pytest.raises(MonokernelError, match=r"(?s)cannot compile small.cu for sm_90.*kSize"):
        build(broken)
    assert not broken.cache_path.exists()
    with pytest.raises(MonokernelError, match="cannot compile for sm_999"):
        build(replace(PROGRAM, arch=999))
