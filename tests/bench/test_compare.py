import shutil

import pytest

from monokernel.bench.compare import Case, interleave
from monokernel.bench.tables import render

SMALL = ("--contexts", 8, "--steps", 4, "--prompts", 20, "--users", 2, "--repeats", 2)

PEER = """
import json, sys
options = dict(zip(sys.argv[1::2], sys.argv[2::2]))
assert open(options["-m"], "rb").read(4) == b"GGUF" and options["-ngl"] == "99"
assert [options.get(key) for key in ("-p", "-d", "-n")] in (["0", "8", "4"], ["20", None, "0"])
for flash in options["-fa"].split(","):
    samples = [8000 if flash == "1" else 4000] * int(options["-r"])
    print(json.dumps({"build_commit": "abc", "flash_attn": flash == "1", "samples_ns": samples}))
"""


def test_the_engines_take_turns_and_the_peer_keeps_its_faster_setting():
    order = []

    def ours():
        order.append("ours")
        return 1.0

    def theirs(flash):
        order.append(list(flash))
        return {on: [2.0, 3.0, 100.0] if on else [4.0, 4.0, 4.0] for on in flash}

    row = interleave(Case({}, ours, theirs, turns=2))
    assert order == ["ours", "ours", [True, False], "ours", "ours", [True], "ours", "ours"]
    assert (row["ours_us"], row["peer_us"], row["flash_attention"]) == (1e6, 3e6, True)


def test_the_peer_is_read_per_step_and_a_missing_batched_bench_is_reported(on_cpu, program):
    result = on_cpu("compare", *SMALL, "--peer", program("llama-bench", PEER).parent)
    one, several, prefill = result["rows"]
    assert (one["peer_us"], one["flash_attention"], one["peer"]["build_commit"]) == (1, False, "abc")
    assert prefill["peer_us"] == 4
    assert "llama-batched-bench is not beside" in several["problem"]


def test_a_peer_that_fails_is_quoted(on_cpu, program):
    result = on_cpu("compare", *SMALL, "--peer", program("llama-bench", "raise SystemExit('no memory')"))
    assert "(exit status 1). It said: no memory" in render("compare", {"compare": result})


def test_with_no_peer_it_skips_and_says_so(on_cpu, tmp_path):
    result = on_cpu("compare", *SMALL, PATH=str(tmp_path))
    assert result["status"].startswith("skipped: llama-bench is not on PATH")
    assert result["rows"] == []


@pytest.mark.skipif(not shutil.which("llama-batched-bench"), reason="llama.cpp is not on PATH")
def test_llama_cpp_runs_the_exported_model_and_no_ratio_is_given_off_the_gpu(on_cpu):
    result = on_cpu("compare", *SMALL)
    counts = [sorted(map(len, row["runs_us"].values())) for row in result["rows"]]
    assert counts == [[2, 4, 6], [2, 2, 4], [2, 2, 4]]
    assert render("compare", {"compare": result}).count("not both on a GPU") == 3
