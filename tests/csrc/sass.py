"""A CUBIN's machine code, as nvdisasm prints it."""

import re
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path

from monokernel.errors import MonokernelError


def listing(cubin, *options):
    wheel = Path(sysconfig.get_path("purelib")).glob("nvidia/*/bin/nvdisasm")
    if not (nvdisasm := next(wheel, None) or shutil.which("nvdisasm")):
        raise MonokernelError("nvdisasm is absent. Run: pip install nvidia-cuda-nvdisasm")
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        command = [nvdisasm, "-c", *options, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def loops(cubin):
    """For each backward branch, the instructions that it repeats, each with its place in the source."""
    code, labels, frames, found = [], {}, [], []
    for line in listing(cubin, "--print-line-info-inline").splitlines():
        if source := re.search(r'## File "[^"]*/(.+?)", line (\d+)', line):
            frames = [] if frames and frames[-1] is None else frames
            frames.append(f"{source[1]}:{source[2]}")
        elif label := re.match(r"(\.L_\w+):", line):
            labels[label[1]] = len(code)
        elif instruction := re.search(r"/\*[0-9a-f]{4,}\*/\s+(.*?);", line):
            code.append((instruction[1], " in ".join(filter(None, frames))))
            frames.append(None)
            if (branch := re.search(r"BRA.*\((\.L_\w+)\)", instruction[1])) and branch[1] in labels:
                found.append(code[labels[branch[1]] :])
    return found
