"""Convert a Hugging Face checkpoint to a GGUF that llama.cpp also runs."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from monokernel.cache import cache_dir
from monokernel.errors import MonokernelError
from monokernel.loader.convert.checkpoint import Checkpoint, read_checkpoint
from monokernel.loader.convert.safetensors import read_tensors
from monokernel.loader.convert.tokenizer import tokenizer_values
from monokernel.loader.gguf.encodings import ENCODINGS
from monokernel.loader.gguf.files import Tensor, open_gguf
from monokernel.loader.gguf.metadata import Metadata
from monokernel.loader.gguf.quantize import quantize
from monokernel.loader.gguf.writer import PendingTensor, write_gguf
from monokernel.loader.hub.resolve import Spec, locate
from monokernel.loader.models.assemble import assemble, to_float32
from monokernel.loader.models.layers import ModelConfig, Part
from monokernel.loader.models.mixes import MIXES, type_in_mix
from monokernel.loader.models.tensors import EMBEDDING, FINAL_NORM, HEAD, layer_tensors
from monokernel.progress import Advance, progress

OUTPUT_TYPES = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "F16", "BF16", "F32")

#: Part of a cached file's name. Raise it when the same checkpoint would convert differently.
_FORMAT = 2
#: Weights converted at a time: few enough to stay in the processor's cache.
_PIECE = 1 << 18
_GLOBAL_TENSORS = {
    "model.embed_tokens.weight": EMBEDDING,
    "model.norm.weight": FINAL_NORM,
    "lm_head.weight": HEAD,
}
#: What a model that also sees has before its text model's names, and the tensors that only images need.
_TEXT_MODEL, _VISION = "language_model.", ("vision_tower.", "multi_modal_projector.")


def convert(source: Spec, output: str | os.PathLike[str], type: str = "Q4_0") -> Path:
    """Convert a checkpoint folder or `owner/repo`. `output` is replaced only by a whole file."""
    if type.upper() not in OUTPUT_TYPES:
        raise MonokernelError(
            f"Cannot convert to {type!r}. Choose from {', '.join(OUTPUT_TYPES)}; "
            "for other types, convert to F16 and run llama-quantize."
        )
    place = locate(source)
    if isinstance(place, Path):
        if not place.is_dir():
            raise MonokernelError(f"{place} is a file. Name the folder with config.json and the safetensors.")
        folder, label = place, str(place)
    elif place[1]:
        raise MonokernelError(f"Name the repo {place[0]} without ':{place[1]}', and choose the type apart.")
    else:
        from monokernel.loader.hub.fetch import fetch_checkpoint

        folder, label = fetch_checkpoint(place[0]), place[0]
    if os.path.exists(output) and any(os.path.samefile(output, file) for file in _inputs(folder)):
        raise MonokernelError(f"{output} is part of the checkpoint. Choose another output file.")
    _convert(folder, Path(output), type.upper(), label)
    return Path(output)


def converted(folder: Path, type: str = "Q4_0", label: str | None = None) -> Path:
    """The cached conversion of `folder`, made afresh if it is damaged or any input has changed."""
    stamps = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in _inputs(folder)]
    digest = hashlib.sha256(ascii([str(folder.resolve()), stamps]).encode()).hexdigest()[:16]
    label = label or str(folder)
    stem = re.sub(r"[^\w.-]", "_", _model_name(label), flags=re.ASCII)[:100]
    path = cache_dir() / "models" / f"{stem}-{type}-{digest}-v{_FORMAT}.gguf"
    with suppress(MonokernelError):
        return open_gguf(path).path
    _convert(folder, path, type, label)
    return path


def is_outdated(path: Path) -> bool:
    """Whether this is a cached conversion that today's `converted` would make differently."""
    return path.parent == (cache_dir() / "models").absolute() and not path.stem.endswith(f"-v{_FORMAT}")


def _inputs(folder: Path) -> list[Path]:
    patterns = ("*.safetensors", "*.json", "*.jinja")
    return sorted(file for pattern in patterns for file in folder.glob(pattern) if file.is_file())


def _model_name(label: str) -> str:
    return os.path.basename(os.path.abspath(label)).encode(errors="replace").decode()


def _convert(folder: Path, output: Path, mix: str, label: str) -> None:
    checkpoint = read_checkpoint(folder, label)
    parts = _possible_parts(checkpoint.config)
    tensors = _renamed(read_tensors(folder), parts, checkpoint, label)
    values = {
        **checkpoint.values,
        "general.type": "model",
        "general.name": _model_name(label),
        "general.file_type": MIXES[mix][1],
        "general.quantization_version": 2,
        **tokenizer_values(folder, checkpoint.config.vocab, label),
    }
    assemble(Metadata(label, values), tensors)  # What would not load is refused before any work.

    total = sum(tensor.data.size for tensor in tensors.values())
    with progress(f"Converting {label} to {mix}", total) as advance:
        pending = []
        for name, tensor in tensors.items():
            type = "F32"
            if len(tensor.shape) == 2:
                type = type_in_mix(mix, checkpoint.config, HEAD not in tensors, name)
                type = "F16" if tensor.shape[1] % ENCODINGS[type].block_weights else type
            order = _row_order(tensor, parts.get(name), checkpoint.config)
            pieces = partial(_pieces, tensor, order, type, label, advance)
            pending.append(PendingTensor(name, type, tensor.shape, pieces))
        write_gguf(output, values, pending)


def _possible_parts(config: ModelConfig) -> dict[str, Part]:
    """The first part of each tensor that a layer may have, by its GGUF name. Biases are optional."""
    biased = config.with_mixers(lambda _, mixer: replace(mixer, qkv_bias=True))
    layers = (layer_tensors(biased, index) for index in range(config.n_layers))
    return {name: parts[0] for layer in layers for name, parts in layer.items()}


def _renamed(
    found: dict[str, Tensor], parts: dict[str, Part], checkpoint: Checkpoint, label: str
) -> dict[str, Tensor]:
    """The tensors under their GGUF names. Unknown ones keep theirs, to be refused by name."""
    names = _GLOBAL_TENSORS | {
        f"model.layers.{ours.split('.')[1]}.{part.checkpoint}": ours for ours, part in parts.items()
    }
    tensors = {
        names.get(name.removeprefix(_TEXT_MODEL), name): tensor
        for name, tensor in found.items()
        if not name.startswith(_VISION)
        if not name.endswith("rotary_emb.inv_freq")  # Old checkpoints saved this derived table.
    }
    if checkpoint.tied and HEAD in tensors:
        tensors.setdefault(EMBEDDING, tensors.pop(HEAD))
    if checkpoint.tied is False and HEAD not in tensors:
        raise MonokernelError(f"{label} has an untied head but lacks lm_head.weight. Use a whole checkpoint.")
    for name, divisors in checkpoint.divisors.items():
        tensors[name] = Tensor(name, "F32", divisors.shape, divisors.view(np.uint8))
    return tensors


def _row_order(tensor: Tensor, part: Part | None, config: ModelConfig) -> NDArray[np.intp]:
    """A checkpoint pairs row i of a head with row i + half. Some GGUFs have them side by side."""
    order = np.arange(tensor.shape[0])
    if part and part.rotated and config.rope_pairs == "adjacent":
        return order.reshape(-1, 2, config.head_dim // 2).swapaxes(1, 2).ravel()
    return order


def _pieces(
    tensor: Tensor, order: NDArray[np.intp], type: str, label: str, advance: Advance
) -> Iterator[NDArray[Any]]:
    rows = tensor.data.reshape(len(order), -1)
    step = max(_PIECE // rows.shape[1], 1)
    limit = np.finfo(np.float32 if type in ("F32", "BF16") else np.float16).max
    for start in range(0, len(order), step):
        piece = rows[order[start : start + step]]
        values = to_float32(piece, tensor.type)
        if not np.abs(values).max() <= limit:
            raise MonokernelError(
                f"{label} has a weight in {tensor.name} that is not finite or is too large for {type}. "
                "Download the checkpoint again, or convert it to BF16."
            )
        yield quantize(values, type)
        advance(piece.size)
