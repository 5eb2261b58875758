"""The command line. Each public module defines one `command`, which `main` finds by its name."""
