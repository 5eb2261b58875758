"""Sorts replies into reasoning, answer and tool calls.

Each file in `families` describes how some models write, in the terms of `forms`, `parts` and `pairs`. A
description both reads a call and writes its grammar. `reply_format` chooses a model's, and
`stream` sorts by it.
"""
