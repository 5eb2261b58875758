"""SentencePiece's BPE: join the neighbours whose union scores highest, until none can be joined."""

from __future__ import annotations

import heapq
import re
from functools import lru_cache

from monokernel.loader.gguf.metadata import Metadata
from monokernel.loader.text.vocabulary import TokenType, Vocabulary

_SPACE = "\u2581"
_LONGEST_CACHED = 64
_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_WORD = re.compile(f"{_SPACE}*[^{_SPACE}]+|{_SPACE}+")


class SentencePiece:
    """Encodes stretches of text that hold no special token."""

    add_bos = True

    def __init__(self, metadata: Metadata, vocabulary: Vocabulary) -> None:
        tokens = vocabulary.tokens
        #: A space is put before each stretch, so that its first word is spelled like any other.
        self.adds_space = metadata.flag("tokenizer.ggml.add_space_prefix", True)
        self._vocabulary = vocabulary
        self._scores: list[float] = [0.0] * len(tokens)
        if "tokenizer.ggml.scores" in metadata:
            self._scores = metadata.numbers("tokenizer.ggml.scores", len(tokens)).tolist()
        self._pieces = {
            text: token
            for text, token in vocabulary.ids.items()
            if text not in vocabulary.markers and vocabulary.types[token] != TokenType.BYTE
        }
        #: When no piece reaches from one word into the next, each word can be merged alone, once.
        self.by_word = not any(_SPACE in text.lstrip(_SPACE) for text in self._pieces)
        self._merge_word = lru_cache(maxsize=16_384)(self._merge)

    def encode(self, text: str) -> list[int]:
        """The caller adds any space before the text."""
        text = text.replace(" ", _SPACE)
        if not self.by_word:
            return self._merge(text)
        ids: list[int] = []
        for word in _WORD.findall(text):
            ids += self._merge_word(word) if len(word) <= _LONGEST_CACHED else self._merge(word)
        return ids

    def encode_exactly(self, text: str) -> list[int]:
        """The sign that stands for a space in a piece is itself spelled in bytes."""
        first, *others = text.split(_SPACE)
        return self.encode(first) + [
            id for other in others for id in self._bytes(_SPACE) + self.encode(other)
        ]

    def token_bytes(self, token: int) -> bytes:
        text = self._vocabulary.tokens[token]
        if byte := _BYTE.fullmatch(text):
            return bytes.fromhex(byte[1])
        return text.replace(_SPACE, " ").encode()

    def _merge(self, text: str) -> list[int]:
        size = len(text)
        # The symbol that starts at i is text[i:end[i]]; an absorbed one has an end of 0.
        end, previous = list(range(1, size + 1)), list(range(-1, size))
        queue: list[tuple[float, int, int]] = []

        def offer(left: int) -> None:
            if left >= 0 and end[left] < size:
                stop = end[end[left]]
                if (token := self._pieces.get(text[left:stop])) is not None:
                    heapq.heappush(queue, (-self._scores[token], left, stop))

        for start in range(size):
            offer(start)
        while queue:
            _, left, stop = heapq.heappop(queue)
            right = end[left]
            if 0 < right < size and end[right] == stop:  # Else a neighbour has changed since the offer.
                end[left], end[right], previous[stop] = stop, 0, left
                offer(previous[left])
                offer(left)
        return [
            token for start in range(size) if end[start] for token in self._spell(text[start : end[start]])
        ]

    def _spell(self, symbol: str) -> list[int]:
        return [self._pieces[symbol]] if symbol in self._pieces else self._bytes(symbol)

    def _bytes(self, symbol: str) -> list[int]:
        """Its bytes' tokens, or else the unknown token."""
        names, ids = [f"<0x{byte:02X}>" for byte in symbol.encode()], self._vocabulary.ids
        if all(name in ids for name in names):
            return [ids[name] for name in names]
        return [] if self._vocabulary.unknown is None else [self._vocabulary.unknown]
