"""Constrained output: `grammars` says what a reply may be, and `constraint` holds a reply to it."""
