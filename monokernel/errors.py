"""The exception that callers need to catch, and the one kind that they may want to tell apart."""


class MonokernelError(Exception):
    """An expected failure. Its message names the thing, the cause and the way out."""


class PromptTooLongError(MonokernelError):
    """A prompt or a turn does not fit in the context. Nothing was cut, and nothing was changed."""
