import random
import struct
import subprocess
import sys
import tracemalloc
from contextlib import suppress

import gguf
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from monokernel.errors import MonokernelError
from monokernel.loader.gguf.encodings import ENCODINGS
from monokernel.loader.gguf.files import open_gguf
from monokernel.loader.gguf.header import parse_header
from monokernel.loader.model import load_model
from tests.models import tiny_gguf


def text(value):
    return struct.pack("<Q", len(value)) + value


def header(keys=(), tensors=()):
    return b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys)) + b"".join([*keys, *tensors])


def tensor(name=b"t", size=8, type=0, offset=0):
    return text(name) + struct.pack("<IQIQ", 1, size, type, offset)


def test_the_header_reads_as_the_gguf_package_reads_it(tiny):
    ours, theirs = open_gguf(tiny), gguf.GGUFReader(tiny)
    assert list(ours.tensors) == [entry.name for entry in theirs.tensors]
    for entry in theirs.tensors:
        mine = ours.tensors[entry.name]
        assert (mine.type, mine.shape) == (entry.tensor_type.name, tuple(entry.shape[::-1]))
        assert mine.data.tobytes() == entry.data.tobytes()
    fields = {key: field.contents() for key, field in theirs.fields.items() if not key.startswith("GGUF.")}
    assert fields.keys() == ours.metadata.values.keys()
    for key, value in ours.metadata.values.items():
        assert np.array_equal(value.load() if hasattr(value, "load") else value, fields[key]), key


@given(st.lists(st.binary(max_size=6) | st.text().map(str.encode)))
@example([b"", b"a\xf0\x9f", b"", b"\xa6" * 70_000, "né".encode(), b""])
@example([b"a\0", b"\0" * 8, b"b"])
def test_each_string_of_an_array_is_decoded_as_if_alone(strings):
    key = text(b"k") + struct.pack("<IIQ", 9, 8, len(strings)) + b"".join(map(text, strings))
    expected = [string.decode("utf-8", "replace") for string in strings]
    assert parse_header(header([key]), "test").metadata.strings("k") == expected


def test_block_sizes_are_ggmls():
    for name, encoding in ENCODINGS.items():
        kind = gguf.GGMLQuantizationType[name]
        assert (encoding.code, encoding.block_weights, encoding.block_bytes) == (
            kind,
            *gguf.GGML_QUANT_SIZES[kind],
        )


def test_every_scalar_type_is_read():
    scalars = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
    values = {code: -1 if code in "bhifqd" else 1 for code in scalars.values()}
    keys = [text(c.encode()) + struct.pack(f"<I{c}", kind, values[c]) for kind, c in scalars.items()]
    assert parse_header(header(keys), "f").metadata.values == values


NUMBER = text(b"k") + struct.pack("<II", 4, 1)
BAD_FILES = {
    "is empty": b"",
    "HTML page": b"\n<!DOCTYPE html><html><body>Sign in</body></html>",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
    "safetensors": struct.pack("<Q", 8) + b'{"a": 1}',
    "came before GGUF": b"tjgg" + bytes(20),
    "not a GGUF": b"PK\x03\x04" + bytes(20),
    "inside its header": b"GG",
    "big-endian": b"GGUF" + struct.pack(">IQQ", 3, 1, 1),
    "version 1": b"GGUF" + struct.pack("<III", 1, 0, 0),
    "version 4": b"GGUF" + struct.pack("<IQQ", 4, 0, 0),
    "1,099,511,627,776 tensors": b"GGUF" + struct.pack("<IQQ", 3, 2**40, 0),
    "1,099,511,627,776 metadata keys": b"GGUF" + struct.pack("<IQQ", 3, 0, 2**40),
    "1,099,511,627,776 items": header([text(b"k") + struct.pack("<IIQ", 9, 8, 2**40)]),
    "1,099,511,627,776 bytes": header([text(b"k") + struct.pack("<IQ", 8, 2**40)]),
    "header runs past": header([text(b"k") + struct.pack("<IIQQQ", 9, 8, 2, 2**64 - 1, 0)]),
    "values of type 9": header([text(b"k") + struct.pack("<IIQ", 9, 9, 1)]),
    "key 'k' twice": header([NUMBER, NUMBER]),
    "no power of two": header([text(b"general.alignment") + struct.pack("<II", 4, 24)]),
    "tensor 't' twice": header([], [tensor(), tensor(offset=32)]) + bytes(128),
    "overlaps": header([], [tensor(size=16), tensor(b"u", offset=32)]) + bytes(128),
    "type number 4": header([], [tensor(type=4)]),
    "Q4_0 cannot hold": header([], [tensor(type=2)]),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(tmp_path, cause):
    (path := tmp_path / "bad.gguf").write_bytes(BAD_FILES[cause])
    with pytest.raises(MonokernelError, match=rf"bad\.gguf .*{cause}"):
        load_model(path)


def test_a_file_cut_anywhere_in_its_header_is_called_incomplete(tiny):
    data = tiny.read_bytes()
    for size in range(1, gguf.GGUFReader(tiny).data_offset, 7):
        with pytest.raises(MonokernelError, match="incomplete"):
            parse_header(data[:size], "f")


def test_a_file_cut_in_its_data_is_refused_with_both_sizes(tiny):
    data = tiny.read_bytes()
    with pytest.raises(
        MonokernelError, match=f"end at byte {len(data):,} but the file has {len(data) - 1:,}"
    ):
        parse_header(data[:-1], "f")


def test_loading_imports_nothing_slow(tiny):
    code = f"import sys, monokernel.loader.model as m; m.load_model({str(tiny)!r}); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"gguf", "jinja2", "huggingface_hub", "rich", "tokenizers"} & set(loaded)


def mutate(data, rng, fields):
    """Overwrite a few places, mostly just after a name, where the types, counts and values are."""
    data = bytearray(data)
    for _ in range(rng.choice((1, 1, 2, 5))):
        at = (
            rng.choice(fields) + rng.choice((0, 4, 4, 4, 8, 12, 16))
            if rng.random() < 0.7
            else rng.randrange(len(data))
        )
        edge = rng.choice((0, 1, 2, 6, 7, 8, 9, 12, 255, 2**31, 2**32 - 1, 0x7FC00000, 0x7F800000))
        new = rng.choice(
            (rng.randbytes(1), struct.pack("<I", edge), struct.pack("<Q", 2 ** rng.randrange(64)))
        )
        data[at : at + len(new)] = new
    return data


@pytest.mark.parametrize("mutants", [200, pytest.param(40_000, marks=pytest.mark.slow)])
@pytest.mark.filterwarnings("error")
def test_a_mutated_header_loads_or_is_refused_in_bounded_memory(tmp_path, mutants):
    extra = {
        "qwen3.rope.scaling.type": "yarn",
        "qwen3.rope.scaling.factor": 4.0,
        "general.sampling.temp": 0.5,
    }
    path = tiny_gguf(tmp_path / "m.gguf", n_layers=1, vocab=270, metadata=extra)
    reader = gguf.GGUFReader(path)
    named = [*reader.fields.values(), *(entry.field for entry in reader.tensors)]
    fields = [4, 12] + [field.offset + 8 + len(field.name) for field in named]
    original, rng, loaded = path.read_bytes()[: reader.data_offset], random.Random(0), 0

    tracemalloc.start()
    try:
        for _ in range(mutants):
            with path.open("r+b") as file:
                file.write(mutate(original, rng, fields)[: len(original)])
            with suppress(MonokernelError):
                model = load_model(path)
                assert np.isfinite(model.weights.config.rope_frequencies).all()
                _ = model.sampling_defaults, model.end_tokens, model.has_template
                model.tokenizer.decode(model.tokenizer.encode_prompt("a to <think> é"))
                loaded += 1
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 32 << 20
    assert 0 < loaded < mutants / 2
