"""Turns the emulator's counts and the machine code into one figure for each budget."""

import json
import re
from dataclasses import dataclass
from functools import cache

from monokernel.bench.measures.decode import step_bytes
from monokernel.errors import MonokernelError
from monokernel.jit.compiler import ARCHITECTURES, compile_kernels, compile_plans, included, wide_kernel
from monokernel.jit.formats import TILE
from monokernel.jit.plan import make_plan
from monokernel.loader.synthetic.shapes import SHAPES, Synthetic
from monokernel.loader.synthetic.weights import outline_weights
from monokernel.runtime.backends.cuda.device import wide_forms
from monokernel.runtime.backends.cuda.memory import wide_bytes
from tests.budgets.workloads import CONTEXT, EXPERT_SLICES, MODEL, ROWS
from tests.csrc import sass
from tests.csrc.emulate import emulate
from tests.emulator.cards import CARDS

#: A line inlined from one of these functions reads activations or polls: a strong load, or a look at logits.
_READS_ACTIVATIONS = re.compile(r"load_(relaxed|acquire|from_host)\w*|sample")
#: The most instructions that each type may take for 256 weights, which is one mma.
LOOPS = {"Q4_0": 13, "Q4_K": 16, "Q5_K": 18, "Q6_K": 18.5, "IQ4_NL": 22, "IQ4_XS": 24, "Q3_K": 18, "Q2_K": 16}
LOOPS["MXFP4"] = 17
_COSTLY_CALL = re.compile("Memcpy|Memset|Alloc|Free|Synchronize")
_SECTOR_BYTES = 32


@dataclass(frozen=True)
class Budget:
    name: str
    measured: float
    #: None for a figure that is only listed.
    limit: float | None
    #: The decimals that are shown, and that count.
    decimals: int = 0

    @property
    def missed(self):
        return self.limit is not None and round(self.measured, self.decimals) > self.limit


def reads():
    """In whole sectors, so that bytes which a load fetches and does not use count too."""
    for rows in ROWS["default"]:
        ratio = _bytes_read(_steps("default")[str(rows)]) / step_bytes(
            MODEL.outline(), CONTEXT + 1, "f16", rows
        )
        yield Budget(f"Global reads over the weights and KV needed, {_rows(rows)}", ratio, 1.05, 3)


def expert_reads():
    """Likewise. The step's own scores say which experts it needed."""
    for name, model in EXPERT_SLICES.items():
        weights = model.outline()
        experts = weights.config.layers[0].feed_forward
        size = sum(m.data.size for role, m in weights.layers[0].matrices.items() if "exps" in role)
        for rows, step in _run("--card h100 --lines", "experts", name)[0].items():
            more = sum(count - experts.k for count in step["experts"]) * size // experts.count
            ratio = _bytes_read(step) / (step_bytes(weights, CONTEXT + 1, "f16", int(rows)) + more)
            yield Budget(f"Global reads over those needed, {name}, {_rows(int(rows))}", ratio, 1.1, 3)


def _bytes_read(step):
    return _SECTOR_BYTES * sum(
        counts["global_sectors_read"]
        for place, counts in step["lines"].items()
        if not any(map(_READS_ACTIVATIONS.fullmatch, _functions(place)))
    )


def activations():
    """With barriers, since a tagged reader's polls and its reads are the same loads."""
    c, blocks = MODEL.shape.config(), CARDS["h100"].sms
    queries, normed = c.n_heads * c.head_dim, 2 * c.hidden + 4 * c.hidden // TILE
    # Each projection's outputs, and the bytes of one row's input: f16 values, and an f32 square a tile.
    layer = [
        (queries + 2 * c.n_kv_heads * c.head_dim, normed),
        (c.hidden, 2 * queries),
        (c.ffn, normed),
        (c.hidden, 2 * c.ffn),
    ]
    stages = [*layer * c.n_layers, (c.vocab, normed)]
    once = sum(min(outputs // TILE, blocks) * size for outputs, size in stages)
    for rows in ROWS["barriers"]:
        lines = _steps("barriers")[str(rows)]["lines"]
        read = sum(counts["global_bytes_read"] for place, counts in lines.items() if "input.cuh:" in place)
        yield Budget(
            f"A block's reads of each activation in a stage, {_rows(rows)}", read / rows / once, 1, 2
        )


def instructions():
    """Of the longest of the kernel's copies of each loop, in a model that has no other type."""
    config = SHAPES["qwen3-1.7b"].config()
    binaries = compile_plans([make_plan(outline_weights(config, name), 90) for name in LOOPS], [8])
    for (name, limit), binary in zip(LOOPS.items(), binaries, strict=True):
        longest = max(length / count for length, count in _product_loops(binary.cubin))
        yield Budget(f"SASS instructions for 256 weights, {name}", longest, limit, 2)


def conflicts():
    """In the product probe. The kernel's PTX may hold a load in pieces that ptxas joins again."""
    alone = _run("--sms 1", "loops")[0]
    yield Budget("Bank conflicts in a unit, of any type", max(alone.values()), 0)


def waits():
    barriers = {name: step["barriers"] for name, step in _steps("barriers").items()}
    # One more follows the embedding.
    yield Budget("Grid barriers in a layer", (barriers["headless"] - 1) / MODEL.shape.n_layers, 5)
    for name, case in (("greedy", "greedy"), ("top-k 64", "16")):
        yield Budget(
            f"Grid barriers for the head and sampling, {name}", barriers[case] - barriers["headless"], 3
        )


def wide_instructions():
    """All of an iteration that ends a chain and asks L2 for weights, but for the scaling of huge rows."""
    plan = make_plan(outline_weights(SHAPES["qwen3-1.7b"].config(), "Q4_0"), 90)
    loop = max(sass.loops(compile_kernels([wide_kernel(plan)])[0].cubin), key=_wide_products)
    taken = [
        (code, place) for code, place in loop if "scale_huge_rows" not in _functions(place, "prefill.cu")
    ]
    # The first group's 32 mmas are there twice, with their 8 loads, and one of the two runs.
    count = (len(taken) - 40) / (_wide_products(taken) - 32)
    yield Budget("Wide prefill: SASS instructions for each `mma` in the large tile, Q4_0", count, 3.5, 2)


def _wide_products(loop):
    """None count in a loop that holds others."""
    count = sum(
        "HMMA" in code for code, place in loop if "multiply_packets" in _functions(place, "prefill.cu")
    )
    return count if count <= 288 else 0


def wide_resources():
    weights = Synthetic("", SHAPES["qwen3-1.7b"], "Q4_K_M").outline()
    plans = [make_plan(weights, arch) for arch in ARCHITECTURES]
    binaries = compile_kernels([wide_kernel(plan, form) for plan in plans for form in wide_forms(plan, True)])
    spilled = max(binary.spill_bytes + binary.stack_bytes for binary in binaries)
    yield Budget("Wide prefill: bytes spilled on any architecture, Qwen3-1.7B in Q4_K_M", spilled, 0)
    yield Budget("Wide prefill: MiB of workspace, likewise", max(map(wide_bytes, plans)) / 2**20, 256)


def wide_traffic():
    """On an architecture of each form of the pipeline. The others have the same PTX as one of these."""
    reads, conflicts = [], []
    for arch, form in ("sm_75", "mma"), ("sm_86", "mma"), ("sm_90", "mma"), ("sm_90", "wgmma"):
        facts, report = _run(f"--arch {arch} --lines", "wide", form)
        sectors = sum(
            counts["global_sectors_read"]
            for place, counts in report["lines"].items()
            if "prefill.cu" in place and "load_streaming" in _functions(place, "prefill.cu")
        )
        reads.append(sectors * _SECTOR_BYTES / (facts["tiles"] * facts["weight_bytes"]))
        conflicts.append(report["kernels"]["prefill"]["shared_bank_conflicts"])
    yield Budget("Wide prefill: reads of the weights for each 64 tokens", max(reads), 1, 3)
    yield Budget("Wide prefill: bank conflicts in a pass", max(conflicts), 0)


def host_calls():
    """A launch may first map the pages that its context grows into."""
    tokens = _run("", "stream")[0]["calls"]
    costly = {True: 0, False: 0}
    for calls in tokens:
        costly["cuLaunchCooperativeKernel" in calls] += sum(bool(_COSTLY_CALL.search(name)) for name in calls)
    yield Budget("Copies, allocations and synchronizing calls between launches", costly[False], 0)
    yield Budget(f"The same with a launch, in {len(tokens)} tokens", costly[True], None)


def host_time():
    yield Budget("µs of Python for a streamed token", 1e6 * _run("", "stream")[0]["seconds"], 30, 1)


#: Those whose figures are the same on every machine.
COUNTED = (
    reads,
    expert_reads,
    activations,
    instructions,
    conflicts,
    waits,
    host_calls,
    wide_instructions,
    wide_resources,
    wide_traffic,
)


def _product_loops(cubin):
    """The instructions and the mmas of each straight run of code that multiplies whole units."""
    listing = sass.listing(cubin, "--print-line-info-inline")
    runs = re.split(r"^\.L_\w+:|^.*\bBRA\b.*$", listing, flags=re.MULTILINE)
    # A centred unit ends in one short mma. That and the mmas that take its inputs' means multiply no weights.
    counted = (
        (run, 16 * run.count("HMMA.1688") or run.count("HMMA")) for run in runs if "project.cuh" in run
    )
    return [(len(re.findall(r"/\*[0-9a-f]{4,}\*/", run)), mmas) for run, mmas in counted if mmas >= 16]


def _steps(form):
    return _run("--card h100 --lines", "steps", form)[0]


@cache
def _run(options, *workload):
    """What the workload printed, and the emulator's report."""
    outcome = emulate(options, "-m", "tests.budgets.workloads", *workload)
    if outcome.status:
        raise MonokernelError(f"The workload {' '.join(workload)} failed:\n{outcome.stderr[-3000:]}")
    return json.loads(outcome.stdout), outcome.report


def _rows(count):
    return f"{count} row{'s' * (count > 1)}"


def _functions(place, kernel="monokernel.cu"):
    """The functions that hold a line and the calls it was inlined into: "ptx.cuh:9 in unit.cuh:5 in ..."."""
    return [_function_at(kernel, *frame) for frame in re.findall(r"(\w+\.cuh):(\d+)", place)]


@cache
def _function_at(kernel, file, line):
    (text,) = (text for name, text in included(kernel).items() if name.endswith(f"/{file}"))
    above = "\n".join(text.splitlines()[: int(line)])
    return ["", *re.findall(r"^ *(?:static )?INLINE .*?(\w+)\(", above, re.MULTILINE)][-1]
