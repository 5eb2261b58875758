"""Finds every barrier, fence and ordered access in the kernel's source, and weakens each in turn.

All the mutants are compiled into one kernel: each site becomes `mutated(n) ? weakened : original`, and the
host sets n as it loads the module. So a mutant costs a run, but no compilation.
"""

import re
from dataclasses import dataclass
from functools import cache

import numpy as np

from monokernel.jit import compiler
from monokernel.runtime.backends.cuda import device, driver

PTX = "common/ptx.cuh"
#: Calls, and what each is replaced by. {} stands for its arguments.
CALLS = {
    "sync_block": {"deleted": "void()"},
    "__syncthreads": {"deleted": "void()"},
    "__syncwarp": {"deleted": "void()"},
    "sync_grid": {"block-wide": "sync_block()"},
    "hand_over": {"deleted": "void()"},
    "sync_loops": {"deleted": "void()"},
    "wait_for_copies": {"deleted": "void()"},
    "wait_for_products": {"deleted": "void()"},
    "begin_products": {"deleted": "void()"},
    "publish_to_products": {"deleted": "void()"},
    "tape.wait": {"deleted": "void()"},
}
#: Each function of ptx.cuh whose instruction has one of these qualifiers gets a weaker twin.
QUALIFIERS = {
    "relaxed": (r"\.(acquire|release)\.", ".relaxed."),
    "cta": (r"\.(acquire|release)\.gpu\.", r".\1.cta."),
    "weak": (r"\.relaxed\.gpu\.", "."),
}
#: The condition that ends a poll for tagged packets.
POLL = r"!__any_sync\((?=kAllLanes, stale)"


@dataclass(frozen=True)
class Mutant:
    number: int
    file: str
    #: The function or struct that holds the site, and the site's place among the same calls there.
    scope: str
    call: str
    index: int
    change: str
    line: int

    @property
    def name(self):
        return f"{self.scope}:{self.call}#{self.index}:{self.change}"


def kernel_files():
    """The sources of both kernels, with their comments blanked."""
    files = compiler.included("monokernel.cu") | compiler.included("prefill.cu")
    return {name: re.sub(r"//.*", "", text) for name, text in sorted(files.items())}


def closing_bracket(text, opening):
    pair, depth = {"(": "()", "{": "{}"}[text[opening]], 0
    for at in range(opening, len(text)):
        depth += (text[at] == pair[0]) - (text[at] == pair[1])
        if depth == 0:
            return at
    raise ValueError(f"unbalanced: {text[opening : opening + 80]}")


def weaker_twins(ptx):
    """Their source, and the replacements that call them."""
    source, calls = "", {}
    for head in re.finditer(r"^INLINE \w+ (\w+)\(.*\) \{", ptx, re.MULTILINE):
        name, function = head[1], ptx[head.start() : closing_bracket(ptx, head.end() - 1) + 1]
        for change, (pattern, weaker) in QUALIFIERS.items():
            if re.search(pattern, function):
                source += re.sub(pattern, weaker, function).replace(name, f"{name}_{change}", 1) + "\n"
                calls.setdefault(name, {})[change] = f"{name}_{change}({{}})"
    return source, calls


@cache
def mutate():
    """Returns the mutants, and the sources that hold them all."""
    files, mutants = kernel_files(), []
    ptx = files.pop(PTX)
    twins, calls = weaker_twins(ptx)
    calls |= CALLS
    sites = re.compile(rf"(?<![\w.])({'|'.join(map(re.escape, calls))})(?:<[^(]*>)?\(|{POLL}")
    scopes = re.compile(r"(?:INLINE [^(\n]*?|^\s+(?=monokernel)|, 1\) (?=prefill))(\w+)\(", re.MULTILINE)

    for file, text in files.items():
        edits, seen = [], []
        for site in sites.finditer(text):
            heads = [head for head in scopes.finditer(text) if head.start(1) <= site.start()]
            if heads[-1].start(1) == site.start():  # a definition
                continue
            scope, call = heads[-1][1], site[1] or "poll"
            seen.append((scope, call))
            end = closing_bracket(text, site.end() - 1) + 1
            code, line = text[site.start() : end], text.count("\n", 0, site.start()) + 1
            for change, weakened in calls.get(call, {"deleted": "true"}).items():
                number = len(mutants) + 1
                mutants.append(Mutant(number, file, scope, call, seen.count(seen[-1]), change, line))
                arguments = " ".join(text[site.end() : end - 1].split())
                code = f"(mutated({number}) ? {weakened.format(arguments)} : {code})"
            edits.append((site.start(), end, code))
        for start, end, code in reversed(edits):
            text = text[:start] + code + text[end:]
        files[file] = text

    switch = "__constant__ int chosen_mutant;\nINLINE bool mutated(int n) { return chosen_mutant == n; }\n"
    return mutants, {**compiler.sources(), **files, PTX: f"{ptx}namespace mk {{\n{twins}}}\n{switch}"}


def install(number):
    """From now on this process runs mutant `number`. Number 0 changes nothing."""
    sources, call = mutate()[1], driver.call

    def call_and_choose(function, *arguments):
        if function.__name__ == "cuModuleGetFunction" and arguments[1] in (b"monokernel", b"prefill"):
            cu, chosen = driver.api(), np.array([number], np.uint32)
            address, size = call(cu.cuModuleGetGlobal, arguments[0], b"chosen_mutant")
            call(cu.cuMemcpyHtoD, address, chosen.ctypes.data, size)
        return call(function, *arguments)

    compiler.sources, driver.call = lambda: sources, call_and_choose
    device.POLL_LIMIT = 2**16  # The compiler hoists a weak load out of its poll, which then never ends.
