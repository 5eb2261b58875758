"""Granite 3's mixtures: Granite's scales, with experts in place of the feed-forward."""

from functools import partial
from typing import Any

from monokernel.loader.gguf.metadata import Metadata
from monokernel.loader.models.architectures import Architecture, granite
from monokernel.loader.models.dense import dense_decoder
from monokernel.loader.models.experts import expert_keys, read_experts
from monokernel.loader.models.layers import ModelConfig
from monokernel.loader.models.source import Source


def describe(source: Source) -> ModelConfig:
    config = dense_decoder(source, "adjacent", experts=partial(read_experts, source))
    return granite.with_scales(config, source)


def own_keys(config: Metadata) -> dict[str, Any]:
    return granite.own_keys(config) | expert_keys(config)


ARCHITECTURE = Architecture(describe, ("granitemoe", "granitemoeshared"), own_keys)
