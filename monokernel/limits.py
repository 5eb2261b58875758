"""Sizes that the kernel is built around, and that the host must respect."""

#: Rows in one step: two `mma` column groups.
MAX_ROWS = 16
#: Positions in one KV page.
PAGE_SIZE = 32
#: Steps in one launch, which bounds how long a kernel stays resident.
MAX_BURST = 64
#: End tokens that the kernel watches for. The host must still check for any others.
MAX_END_TOKENS = 8
