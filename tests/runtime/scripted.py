"""An engine whose model says what a test tells it to, and the real chat templates."""

from unittest.mock import patch

import numpy as np

from monokernel import Engine
from monokernel.loader.synthetic.shapes import Shape
from monokernel.loader.text.vocabulary import TokenType
from tests.loader.oracles import shared
from tests.models import tiny_gguf
from tests.runtime.fakes import ChecksumDevice

QWEN2, QWEN3, LLAMA3 = "Qwen-Qwen2.5-7B-Instruct", "Qwen-Qwen3-0.6B", "meta-llama-Llama-3.2-3B-Instruct"
TOOLS = [
    {"type": "function", "function": {"name": "now", "description": "Tells the time.", "parameters": {}}}
]


def real_template(name):
    return shared(f"templates/{name}.jinja").read_text()


def llama3_gguf(path):
    """A tiny model with Llama 3's control tokens and template."""
    values = Shape().values()
    tokens, types = values["tokenizer.ggml.tokens"].load(), values["tokenizer.ggml.token_type"]
    names = ["begin_of_text", "start_header_id", "eot_id", "end_header_id", "python_tag", "eom_id"]
    tokens[256:262], types[256:262] = [f"<|{name}|>" for name in names], TokenType.CONTROL
    changes = {"tokens": tokens, "token_type": types, "add_bos_token": True}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    return tiny_gguf(path, metadata=metadata | {"tokenizer.chat_template": real_template(LLAMA3)})


class ScriptedDevice(ChecksumDevice):
    """Answers every prompt with `script`. `seen` is the last prompt, as read back from KV.

    Under a mask it spells as much of the script as it may, and else takes the first token that is allowed.
    """

    def __init__(self, max_context, slots):
        super().__init__(slots, max_context)
        self.script, self.seen = [], None
        self.pick = self._next_of_script
        self._reply_start = 0

    def decode(self, rows, steps=1):
        self._reply_start = next(row.sampling.reply_start for row in rows if row.sampling)
        return super().decode(rows, steps)

    def pick_among(self, context, allowed):
        def spell(ids):
            return b"".join(self.tokenizer.token_bytes(token, special=True) for token in ids)

        self.seen, said = context[: self._reply_start], context[self._reply_start :]
        script, done = spell(self.script), spell(said)
        rest = script[len(done) :] if script.startswith(done) else b""
        tokens = [token for token in np.flatnonzero(allowed).tolist() if token < len(self.tokenizer)]
        fitting = [token for token in tokens if rest.startswith(spell([token]))]
        return max(fitting, key=lambda token: len(spell([token])), default=tokens[0])

    def _next_of_script(self, context):
        index = len(context) - self._reply_start
        if index == 0:
            self.seen = context
        return self.script[index] if 0 <= index < len(self.script) else 0


class ScriptedEngine(Engine):
    def __init__(self, model, max_context=2048, slots=4, **options):
        self.fake = ScriptedDevice(max_context, slots)
        with patch("monokernel.runtime.engine.open_device", lambda *_: self.fake):
            super().__init__(model, max_context=max_context, **options)
        self.fake.tokenizer, self.fake.vocab = self.tokenizer, self.config.vocab

    def say(self, *script):
        """Set the reply: these ids, or this text and then the end token."""
        if isinstance(script[0], str):
            script = (*self.tokenizer.encode(script[0], special=True), self.tokenizer.eos)
        self.fake.script = script
        return self

    def spell(self, ids):
        return self.tokenizer.decode(ids, special=True)
