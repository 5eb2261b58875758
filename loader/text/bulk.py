"""Refuse a conversation that is too large, before anything copies, renders or tokenizes all of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence, Sized

from monokernel.errors import MonokernelError, PromptTooLongError
from monokernel.loader.text.sandbox import MAX_CHARACTERS

MAX_MESSAGES = 20_000
MAX_TOOLS = 4096
#: The strings, numbers, lists and objects in the messages, the tools and the template's arguments together.
MAX_VALUES = 200_000
MAX_DEPTH = 100
#: Less text than this is quick to render.
_MUCH_TEXT = 1 << 20
#: Less than this is quick to tokenize, which gives the exact count for the error.
_COUNTED = 1 << 17
#: Few texts have more characters for each token, so those that fit are seldom tokenized twice.
_CHARACTERS_PER_TOKEN = 8
_SLICE = 4096
#: A word is tokenized in one call, which for a longer one is slow and holds up other threads.
_LONG_WORD = 1 << 16
_PROMPT = "The prompt"


def check(
    messages: object, tools: object, args: object, room: int | None, longest_token: Callable[[], int]
) -> None:
    """Check the limits, and that some tokenization of the text could fit in `room`. It takes any input."""
    listed = messages if isinstance(messages, Sequence) and not isinstance(messages, str | bytes) else ()
    check_count(len(listed), MAX_MESSAGES, "messages")
    total = characters_in(messages, tools, args)
    if room is not None and total > _MUCH_TEXT:
        shown = total - characters_in(args) - sum(map(_droppable, listed))
        if (fewest := shown // longest_token()) > room:
            raise too_long(f"{shown:,} characters, and so at least {fewest:,} tokens", room)
    check_count(total, MAX_CHARACTERS, "characters")


def check_texts(texts: Sequence[str], room: int, encode: Callable[[str], Sized], what: str = _PROMPT) -> None:
    """Refuse texts that are far longer than `room`, for work in proportion to `room` and not to them.

    They are tokenized in slices, which bounds the work on one long word too. A cut adds a few tokens to the
    dozens that a slice has at the least, so half of the slices' count is below that of the whole.
    """
    characters = sum(map(len, texts))
    if characters <= _COUNTED:
        return
    if characters <= _CHARACTERS_PER_TOKEN * room and not any(map(_has_long_word, texts)):
        return
    count = 0
    for text in texts:
        for start in range(0, len(text), _SLICE):
            count += len(encode(text[start : start + _SLICE]))
            if (fewest := count // 2) > room:
                raise too_long(f"{characters:,} characters, and so at least {fewest:,} tokens", room, what)


def check_count(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise PromptTooLongError(f"The conversation has more than {limit:,} {what}, the limit. Send fewer.")


def too_long(size: str, room: int, what: str = _PROMPT) -> PromptTooLongError:
    return PromptTooLongError(
        f"{what} has {size}, but the context holds {room:,}. Shorten it, or raise max_context (-c)."
    )


def characters_in(*values: object) -> int:
    """The length of all the text in `values`. The work is bounded by the limits, whatever their size."""
    characters = count = 0
    level = list(values)
    for _ in range(MAX_DEPTH):
        below: list[object] = []
        for value in level:
            if isinstance(value, str):
                characters += len(value)
            elif isinstance(value, Mapping | Sequence):
                keyed = value if isinstance(value, Mapping) else {}
                unparsed = keyed.get("arguments")  # A call's, whose values are counted by their commas.
                count += len(value) + (unparsed.count(",") if isinstance(unparsed, str) else 0)
                check_count(count, MAX_VALUES, "JSON values in its messages and tools")
                below += [*value, *keyed.values()]
        if not (level := below):
            return characters
    raise MonokernelError(
        f"Messages, tools and template_args must hold only what JSON can, nested at most {MAX_DEPTH} deep."
    )


def _has_long_word(text: str) -> bool:
    starts = range(0, len(text) - _LONG_WORD, _LONG_WORD)
    return any(text.find(" ", start, start + _LONG_WORD) < 0 for start in starts)


def _droppable(message: object) -> int:
    """Templates drop the reasoning of earlier replies, which may stand in their content too."""
    if not isinstance(message, Mapping) or message.get("role") != "assistant":
        return 0
    return sum(len(value) for value in message.values() if isinstance(value, str))
