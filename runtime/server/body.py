"""The tools to read a request's JSON with, and the kinds of field that the APIs share."""

from __future__ import annotations

import re
import reprlib
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
)
from pydantic_core import PydanticCustomError

from monokernel.errors import MonokernelError
from monokernel.limits import MAX_TOP_LOGPROBS
from monokernel.loader.text import bulk
from monokernel.runtime.params import SamplingParams
from monokernel.runtime.server.errors import ApiError, invalid, unsupported
from monokernel.runtime.server.job import Json, Served
from monokernel.runtime.validation import Strict, explain, place

#: The options that SamplingParams has another name for.
_RENAMED = {
    "repetition_penalty": "repeat_penalty",
    "repeat_last_n": "repeat_window",
    "stop_token_ids": "stop_tokens",
    "stop_sequences": "stop",
    "n_predict": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
}


class Body(Strict):
    """A request's JSON. A field that is declared is honoured or refused by name, and any other is ignored."""

    #: Fields that are known to change nothing, so that ignoring them is not worth a line in the log.
    ignored: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def read(cls, body: Json, served: Served) -> Self:
        """A null counts as absent. Of several mistakes, that of the earliest field is told."""
        known = {field.alias or name for name, field in cls.__pydantic_fields__.items()}
        fields = {name: body[name] for name in known if body.get(name) is not None}
        served.unknown.note(name for name in body if name not in known and name not in cls.ignored)
        try:
            return cls.model_validate(fields)
        except ValidationError as errors:
            error = errors.errors(include_url=False)[0]
        if isinstance(cause := error.get("ctx", {}).get("error"), ApiError):
            raise cause
        param, value = str(error["loc"][0]), error["input"]
        if error["type"] != "unsupported":
            raise invalid(param, explain(error))
        kind = value.get("type", value) if isinstance(value, dict) else value
        raise unsupported(param, f"{place(error)} {reprlib.repr(kind)}", error["msg"])

    def sampling(self) -> Json:
        """The `Option` fields that are set, for SamplingParams. Of two names for one, the later holds."""
        options: Json = {}
        for name, field in self.__pydantic_fields__.items():
            if _OPTION in field.metadata and name in self.model_fields_set:
                options[_RENAMED.get(name, name)] = getattr(self, name)
        return options


def only(*allowed: object, remedy: str = "Leave it out.") -> AfterValidator:
    """For a field whose other values ask for what the server cannot do."""

    def check(value: object) -> object:
        if value not in allowed:
            raise PydanticCustomError("unsupported", remedy)
        return value

    return AfterValidator(check)


def check_count(served: Served, items: object) -> None:
    """Refuse a list of messages that cannot fit, before each is looked at. Each takes a token at least."""
    if isinstance(items, list):
        if len(items) > (context := served.engine.max_context):
            raise bulk.too_long(f"{len(items):,} messages", context)
        bulk.check_count(len(items), bulk.MAX_MESSAGES, "messages")


def _option(value: Any, info: ValidationInfo) -> Any:
    name = str(info.field_name)
    ours = _RENAMED.get(name, name)
    value = _respelled(ours, value)
    try:
        SamplingParams(**{ours: value})
    except MonokernelError as error:
        raise invalid(name, str(error).replace(ours, name, 1)) from None
    return value


def _respelled(option: str, value: Any) -> Any:
    """Clients of other servers have their own ways to say "off"."""
    match option, value:
        case "logit_bias", dict():
            return {int(key) if re.fullmatch("[0-9]{1,10}", key) else key: b for key, b in value.items()}
        case ("seed" | "max_tokens", int(-1)):
            return None
        case "seed", int() if -(2**63) <= value < 0:
            return value + 2**64
        case "top_k", int(-1):
            return 0
        case "grammar", "":
            return None
        case "stop", "":
            return []
        case "stop", list():
            return [text for text in value if text != ""]
    return value


class _Part(Strict):
    type: Annotated[Any, only("text", "input_text", "output_text", remedy="The model reads only text.")] = (
        "text"
    )
    text: str


def _joined(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    bulk.check_count(len(content), bulk.MAX_MESSAGES, "parts in a message")
    return "\n".join(_text(part, index) for index, part in enumerate(content))


def _text(part: Any, index: int) -> str:
    """One at a time, since pydantic keeps the GIL for all of a list."""
    if isinstance(part, dict) and part.get("type") == "refusal":
        part = {"text": part.get("refusal")}
    return _BY_INDEX.validate_python({index: part})[index].text


_BY_INDEX = TypeAdapter(dict[int, _Part])
#: Makes one string of a list of text parts, with a line break between each two.
JOINED = BeforeValidator(_joined)
_OPTION = AfterValidator(_option)
#: A field that SamplingParams checks and takes.
Option = Annotated[Any, _OPTION]
TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
