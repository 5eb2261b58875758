"""The CUDA sources of the emulator's own tests."""

import re
from pathlib import Path

PATTERN = re.compile(r"^PATTERN\((\w+)\) \{(?: .*\}$|(?s:.*?)^\}$)", re.MULTILINE)


def source(name):
    return (Path(__file__).parent / name).read_text()


def line_of(text, fragment):
    (number,) = (number for number, line in enumerate(text.splitlines(), 1) if fragment in line)
    return number


def pattern_names():
    return PATTERN.findall(source("patterns.cu"))


def pattern(name, old="", new=""):
    """patterns.cu with just one kernel, on its usual lines, in which `old` is replaced by `new`."""

    def keep(kernel):
        if kernel[1] != name:
            return "\n" * kernel[0].count("\n")
        assert not old or kernel[0].count(old) == 1, f"{old!r} must occur once in {name}"
        return kernel[0].replace(old, new)

    return PATTERN.sub(keep, source("patterns.cu"))
