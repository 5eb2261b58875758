"""Builds the stand-in libcuda.so.1 with g++, once for each version of its source."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCE = Path(__file__).parent / "src"
LIBRARY = "libcuda.so.1"
FLAGS = [
    *("-std=c++20", "-O2", "-march=native", "-ftree-vectorize", "-fvect-cost-model=dynamic"),
    *("-fPIC", "-pthread", "-fvisibility=hidden"),
    # PTX integers wrap, its registers have no type, and its floats round after each instruction.
    *("-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"),
]


class BuildError(Exception):
    pass


def cache_folder() -> Path:
    """Not the product's cache: tests move that one, and would rebuild the emulator each time."""
    if chosen := os.environ.get("CUDA_EMULATOR_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "monokernel-emulator"


def compiler(*arguments: str | Path) -> str:
    done = subprocess.run(["g++", *arguments], capture_output=True, text=True, check=False)
    if done.returncode:
        raise BuildError(f"g++ could not build the emulator:\n{done.stderr}")
    return done.stdout


def fingerprint() -> str:
    # The predefined macros name the compiler's version and the instruction set that -march=native chose.
    macros = sorted(compiler(*FLAGS, "-dM", "-E", "-xc++", os.devnull).splitlines())
    digest = hashlib.sha256(repr((FLAGS, macros)).encode())
    for path in sorted(SOURCE.rglob("*")):
        if path.suffix in (".h", ".cpp"):
            digest.update(path.name.encode() + path.read_bytes())
    return digest.hexdigest()[:16]


def compile_library(folder: Path) -> Path:
    def compile_one(source: Path) -> Path:
        target = folder / f"{source.parent.name}_{source.stem}.o"
        hot = source.parent.name in ("ops", "machine", "races")  # the rest is not worth the optimiser's time
        compiler(*FLAGS, *([] if hot else ["-O1"]), "-I", SOURCE, "-c", source, "-o", target)
        return target

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_one, sorted(SOURCE.rglob("*.cpp"))))
    compiler("-shared", "-pthread", f"-Wl,-soname,{LIBRARY}", *objects, "-o", folder / LIBRARY)
    return folder / LIBRARY


def library_folder() -> Path:
    """The folder that holds the built library. Processes that ask at once share one build."""
    if not shutil.which("g++"):
        raise BuildError("the emulator is built with g++, which is not on PATH. Install g++ 11 or later.")
    folder = cache_folder() / fingerprint()
    if not (folder / LIBRARY).exists():
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (folder / LIBRARY).exists():
                print("emulator: building, once for this version of its source", file=sys.stderr)
                with tempfile.TemporaryDirectory(dir=folder) as scratch:
                    compile_library(Path(scratch)).replace(folder / LIBRARY)
    return folder
