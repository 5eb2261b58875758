"""setmaxnreg, in plain PTX, whose threads are taken to start with 32 registers."""

import pytest

from tests.emulator.harness import emulate_each

pytestmark = pytest.mark.slow

PTX = """.version 8.0
.target sm_{target}
.address_size 64
.entry k() {{
.reg .pred lends; .reg .b32 id;
mov.u32 id, %tid.x;
setp.ge.u32 lends, id, {first_lender};
@lends bra LEND;
setmaxnreg.inc.sync.aligned.u32 {raised};
ret;
LEND:
setmaxnreg.dec.sync.aligned.u32 {lowered};
ret;
}}\0"""
#: What differs from a right kernel, and the cause that must be given.
MISUSES = {
    "too many": ({"raised": 48}, "never has that many"),
    "nothing lent": ({"first_lender": 256}, "never has that many"),
    "raised to fewer": ({"raised": 24}, "cannot raise"),
    "lowered to more": ({"lowered": 40}, "cannot lower"),
    "a split warpgroup": ({"first_lender": 96}, "not all four warps"),
    "part of a warpgroup": ({"threads": 224}, "not all four warps"),
    "any card's target": ({"target": "90"}, "needs a target such as sm_90a"),
}


def launch(threads=256, **changes):
    text = PTX.format(**{"target": "90a", "first_lender": 128, "raised": 40, "lowered": 24} | changes)
    return f"gpu.load({text.encode()!r}).run('k', block={threads})"


@pytest.fixture(scope="module")
def printed():
    return emulate_each(
        "", {name: launch(**changes) for name, (changes, _) in MISUSES.items()} | {"right": launch()}
    )


def test_one_warpgroup_may_take_what_another_gives(printed):
    assert printed["right"] == ""


@pytest.mark.parametrize("name", MISUSES)
def test_a_misuse_is_reported(printed, name):
    assert MISUSES[name][1] in printed[name]
