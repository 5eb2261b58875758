"""GGML's tensor encodings.

The types that run are listed here, since importing `gguf` costs more than reading a header does.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Encoding:
    """A GGML type, which stores each run of `block_weights` weights in `block_bytes` bytes."""

    name: str
    code: int
    block_weights: int
    block_bytes: int

    def size(self, weights: int) -> int:
        """The bytes that a whole number of blocks' `weights` take."""
        return weights // self.block_weights * self.block_bytes


#: The types that a matrix may have.
ENCODINGS = {
    encoding.name: encoding
    for encoding in (
        Encoding("Q4_0", 2, 32, 18),
        Encoding("Q4_1", 3, 32, 20),
        Encoding("Q5_0", 6, 32, 22),
        Encoding("Q5_1", 7, 32, 24),
        Encoding("Q8_0", 8, 32, 34),
        Encoding("Q2_K", 10, 256, 84),
        Encoding("Q3_K", 11, 256, 110),
        Encoding("Q4_K", 12, 256, 144),
        Encoding("Q5_K", 13, 256, 176),
        Encoding("Q6_K", 14, 256, 210),
        Encoding("IQ4_NL", 20, 32, 18),
        Encoding("IQ4_XS", 23, 256, 136),
        Encoding("F16", 1, 1, 2),
        Encoding("BF16", 30, 1, 2),
        Encoding("F32", 0, 1, 4),
        Encoding("MXFP4", 39, 32, 17),
    )
}
MATRIX_TYPES = tuple(ENCODINGS)
FLOAT_TYPES = ("F32", "F16", "BF16")

_BY_CODE = {encoding.code: encoding for encoding in ENCODINGS.values()}


def encoding_of(code: int) -> Encoding | None:
    """The type with this code in a file, whether or not it runs; None if GGML has no such type."""
    if code in _BY_CODE:
        return _BY_CODE[code]

    from gguf import GGML_QUANT_SIZES

    for kind, (weights, size) in GGML_QUANT_SIZES.items():
        if kind == code:
            return Encoding(kind.name, code, weights, size)
    return None
