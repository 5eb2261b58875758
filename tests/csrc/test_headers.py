"""No header depends on what was included before it."""

import pytest

from monokernel.jit import compiler
from monokernel.jit.header import kernel_header
from monokernel.jit.plan import make_plan
from monokernel.jit.wide import wide_header
from tests.device.builds import weights_of

HEADERS = [name for name in compiler.sources() if name.endswith(".cuh")]


@pytest.mark.slow
@pytest.mark.parametrize("header", HEADERS)
def test_a_header_compiles_alone(header):
    plan = make_plan(weights_of("qwen3"), 90)
    files = {
        **compiler.sources(),
        "config.cuh": wide_header(plan) if header.startswith("prefill/") else kernel_header(plan, 8),
        "alone.cu": f'#include "{header}"\nextern "C" __global__ void alone() {{}}\n',
    }
    cubin, _ = compiler._run_nvrtc("alone.cu", files, 90)
    assert cubin.startswith(b"\x7fELF")
