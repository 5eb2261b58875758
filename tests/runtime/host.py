"""Watches the host's work on text: how much there is, and which thread does it."""

import threading

from monokernel.loader.text import sandbox


class HostWork:
    """Counts the characters that are tokenized and rendered. While `gate` is clear, both wait."""

    def __init__(self, engine, monkeypatch):
        self.tokenized = self.rendered = 0
        self.threads = set()
        self.gate, self.waiting = threading.Event(), threading.Event()
        self.gate.set()
        recent, render = engine.tokenizer._recent, sandbox.render
        encode = recent._encode

        def counted_encode(text):
            self._enter()
            self.tokenized += len(text)
            return encode(text)

        def counted_render(source, variables):
            self._enter()
            self.rendered += len(text := render(source, variables))
            return text

        monkeypatch.setattr(recent, "_encode", counted_encode)
        monkeypatch.setattr(sandbox, "render", counted_render)

    def _enter(self):
        self.threads.add(threading.current_thread())
        if not self.gate.is_set():
            self.waiting.set()
            assert self.gate.wait(20)
