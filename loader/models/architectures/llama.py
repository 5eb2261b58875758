"""Llama, SmolLM2, and Mistral before version 3."""

from monokernel.loader.models.architectures import Architecture
from monokernel.loader.models.dense import dense_decoder, has_one_window
from monokernel.loader.models.layers import ModelConfig
from monokernel.loader.models.source import Source


def describe(source: Source) -> ModelConfig:
    return dense_decoder(source, "adjacent", windowed=has_one_window(source))


ARCHITECTURE = Architecture(describe, ("llama", "mistral"), windowed=True)
