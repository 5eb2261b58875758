"""The one exception that callers need to catch."""


class MonokernelError(Exception):
    """An expected failure. Its message names the thing, the cause and the way out."""
