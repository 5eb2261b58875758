"""An emulated NVIDIA GPU and sanitizer behind the CUDA driver API. See docs/emulator.md."""
