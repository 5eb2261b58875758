"""Kernels with known results. They run under the emulator, and unchanged on a real GPU."""
