"""A vocabulary and a format with no model behind them: texts are tried on the grammar, or drawn from it."""

import re

import numpy as np

from monokernel import Chunk, SamplingParams
from monokernel.loader.gguf.metadata import Metadata
from monokernel.loader.text.tokenizer import Tokenizer
from monokernel.loader.text.vocabulary import BYTE_CHARACTERS, TokenType, read_vocabulary
from monokernel.runtime.chat.parsers.reply_format import ReplyFormat
from monokernel.runtime.chat.parsers.stream import ReplyParser
from monokernel.runtime.chat.tools import Offer
from monokernel.runtime.completion import joined
from monokernel.runtime.constraints.grammars import grammar_of
from monokernel.runtime.constraints.lexicon import Lexicon

END = "<|im_end|>"
HERMES = '<think> </think> <tool_call> "arguments" </tool_call>'
#: Chance would never spell these, so a drawn reply gets them now and then.
CLOSING_TAGS = ("\n</parameter>", "</｜DSML｜parameter>", "</arg_value>", '<|"|>', "[BEGIN FINAL RESPONSE]")


def tool(name, parameters=None, strict=True):
    if isinstance(parameters, type):
        parameters = parameters.model_json_schema()
    function = {"name": name, "description": "A tool.", "parameters": parameters or {}, "strict": strict}
    return {"type": "function", "function": function}


def byte_tokenizer(controls, end=END):
    """The 256 bytes, and then these control tokens."""
    tokens = [*BYTE_CHARACTERS, *dict.fromkeys([end, *controls])]
    types = np.array([TokenType.NORMAL] * 256 + [TokenType.CONTROL] * (len(tokens) - 256), np.int32)
    values = {"model": "gpt2", "pre": "qwen2", "tokens": tokens, "merges": [], "token_type": types}
    metadata = Metadata(
        "A test", {f"tokenizer.ggml.{k}": v for k, v in (values | {"eos_token_id": 256}).items()}
    )
    return Tokenizer(metadata, read_vocabulary(metadata))


class Speaker:
    def __init__(self, template=HERMES, tokenizer=None):
        """By default each tag in the template is a control token."""
        self.tokenizer = tokenizer or byte_tokenizer(re.findall(r"<\S+?>", template))
        self.format = ReplyFormat.of(template, self.tokenizer.vocabulary.markers)
        self.lexicon = Lexicon(self.tokenizer, self.tokenizer.vocabulary.end_tokens, len(self.tokenizer))

    def start(self, tools=None, choice=None, parallel=True, prompt="", begun="", **params):
        parser = ReplyParser(self.format, Offer.of(tools, choice, parallel), prompt, begun)
        grammar = grammar_of(SamplingParams(**params), parser, self.tokenizer)
        return parser, grammar and self.lexicon.matcher(grammar)

    def allows(self, text, *, spelled=False, **request):
        """Whether it is a whole reply. With `spelled`, its tags are written in plain tokens."""
        _, matcher = self.start(**request)
        ids = self.tokenizer.encode_exactly(text, special=not spelled)
        return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()

    def parse(self, text, **request):
        parser, _ = self.start(**request)
        return self._sort(parser, self.tokenizer.encode_exactly(text, special=True))

    def draw(self, seed, **request):
        """A reply of random tokens among those allowed. It prefers the ones that close things."""
        parser, matcher = self.start(**request)
        random, ids = np.random.default_rng(seed), []
        weights = np.ones(len(self.tokenizer))
        weights[self.tokenizer.encode_exactly('"]},/\n')] = 25
        weights[[*self.tokenizer.vocabulary.markers.values()]] = 25
        while not matcher.is_stopped():
            allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8)[: len(weights)] > 0
            assert not matcher.is_error(), matcher.get_error()
            ids.append(int(random.choice(len(weights), p=weights * allowed / (weights @ allowed))))
            assert matcher.consume_token(ids[-1])
            assert len(ids) < 20_000, self.tokenizer.decode(ids[:2000])
            for tag in CLOSING_TAGS if len(ids) % 40 == 0 else ():
                closing = self.tokenizer.encode_exactly(tag, special=True)
                if matcher.validate_tokens(closing) == len(closing):
                    matcher.consume_tokens(closing)
                    ids += closing
        return self._sort(parser, ids)

    def _sort(self, parser, ids):
        stream = self.tokenizer.stream()
        chunks = [*(Chunk(stream.push(token), [token]) for token in ids), Chunk(stream.flush(), [])]
        for chunk in chunks:
            parser.sort(chunk, last=chunk is chunks[-1])
        return joined(chunks)


def calls_of(reply):
    return [(call["name"], call["arguments"]) for call in reply.tool_calls]
