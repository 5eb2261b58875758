"""A saved session: one JSON object of tokens and turns. With no KV in it, it suits any device."""

from __future__ import annotations

import dataclasses
import json
import os
import reprlib
from typing import Any

from monokernel.cache import write_atomically
from monokernel.errors import MonokernelError
from monokernel.loader.model import Model
from monokernel.runtime.chat.transcript import Transcript

FORMAT, VERSION = "monokernel-session", 1
MAX_BYTES = 64 << 20


def save(transcript: Transcript, path: str | os.PathLike[str]) -> None:
    name, model = _name(path), transcript.model
    if model.path and os.path.exists(name) and model.path.exists() and model.path.samefile(name):
        raise MonokernelError(f"{name} is the model itself. Choose another file.")
    fields = {
        "format": FORMAT,
        "version": VERSION,
        "model": model.name,
        "vocabulary": model.tokenizer.fingerprint,
        "system": transcript.system,
        "tools": transcript.tools,
        "think": transcript.think,
        "template_args": transcript.template_args,
        "turns": [dataclasses.asdict(turn) for turn in transcript.turns],
        "loose_from": transcript.loose_from,
        "tokens": transcript.tokens.tolist(),
    }
    # Backslashreplace spells a lone surrogate, as in an undecodable file name, just as JSON does.
    data = (json.dumps(fields, ensure_ascii=False) + "\n").encode(errors="backslashreplace")
    if len(data) > MAX_BYTES:
        raise MonokernelError(f"The session is over the limit of {MAX_BYTES >> 20} MiB. Compact it first.")
    write_atomically(name, data)


def load(path: str | os.PathLike[str], model: Model) -> Transcript:
    from monokernel.runtime.chat.saved import transcript_of

    name = _name(path)
    fields = _read(name)
    version = fields.get("version")
    if isinstance(version, int) and version > VERSION:
        raise MonokernelError(
            f"{name} is a session of version {version}, and this release reads up to {VERSION}. "
            "Upgrade monokernel."
        )
    if fields.get("vocabulary", model.tokenizer.fingerprint) != model.tokenizer.fingerprint:
        raise MonokernelError(
            f"{name} was saved with {str(fields.get('model'))[:200]!r}, whose vocabulary is not that of "
            f"{model.name}, so its tokens would mean other text. Load it with that model."
        )
    try:
        return transcript_of(fields, model)
    except MonokernelError as error:
        raise MonokernelError(f"{name} is damaged: {str(error).rstrip('.')}. Use another copy.") from None


def _name(path: object) -> str:
    if not isinstance(path, str | os.PathLike) or not (name := os.fsdecode(path)) or "\0" in name:
        raise MonokernelError(f"A session's path must name a file, not {reprlib.repr(path)}.")
    return os.path.expanduser(name)


def _read(name: str) -> dict[str, Any]:
    try:
        with open(name, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise MonokernelError(f"{name} cannot be read: {error.strerror}.") from error
    if len(data) > MAX_BYTES:
        raise MonokernelError(
            f"{name} is over the limit of {MAX_BYTES >> 20} MiB, so it is no saved session."
        )
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError) as error:
        if FORMAT.encode() in data[:100]:
            raise MonokernelError(f"{name} is cut short or damaged: {error}. Use another copy.") from None
        fields = None
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise MonokernelError(f"{name} is not a saved session. Name a file that a session was saved to.")
    return fields
