"""The weight types that the kernel decodes, and the size of each one's packed unit (csrc/gemm/unit.cuh)."""

#: A unit is TILE outputs by UNIT_COLS inputs.
TILE = 16
UNIT_COLS = 256

#: A type's number in the kernel is its place here. The kernel checks these sizes as it compiles.
UNIT_BYTES = {
    "Q4_0": 2304,
    "Q4_1": 2560,
    "Q5_0": 2816,
    "Q5_1": 3072,
    "Q8_0": 4352,
    "Q2_K": 1344,
    "Q3_K": 1760,
    "Q4_K": 2368,
    "Q5_K": 2880,
    "Q6_K": 3360,
    "IQ4_NL": 2304,
    "IQ4_XS": 2208,
    "F16": 8192,
    "BF16": 8192,
    "F32": 8192,
    "MXFP4": 2176,
}
TYPE_NUMBERS = {name: number for number, name in enumerate(UNIT_BYTES)}


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def unit_quarters(cols: int) -> list[int]:
    """The quarters of a unit that each of a row's units takes. Only the last can be short."""
    whole, rest = divmod(ceil_div(cols, UNIT_COLS // 4), 4)
    return [4] * whole + [rest] * (rest > 0)


def packed_bytes(type: str, rows: int, cols: int) -> int:
    return ceil_div(rows, TILE) * sum(unit_quarters(cols)) * UNIT_BYTES[type] // 4
