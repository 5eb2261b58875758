"""What a request asks of the engine, whatever its protocol, and what the server adds to that."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from monokernel.loader.text.messages import Think
from monokernel.runtime.engine import Engine
from monokernel.runtime.generation import Generation
from monokernel.runtime.params import SamplingParams
from monokernel.runtime.server.log import UnknownFields

Json = dict[str, Any]

#: The variables that tell templates how much to think.
_SWITCHES = {"enable_thinking", "thinking", "reasoning_effort"}


@dataclass(frozen=True, slots=True)
class Defaults:
    """For what a request leaves unsaid."""

    #: Fields of SamplingParams.
    sampling: Mapping[str, Any] = field(default_factory=dict)
    think: Think = None
    template_args: Mapping[str, Any] = field(default_factory=dict)
    parse_special: bool = False


@dataclass(frozen=True, slots=True)
class Served:
    """The model as this server offers it."""

    engine: Engine
    #: What responses call the model.
    name: str
    defaults: Defaults
    unknown: UnknownFields = field(default_factory=UnknownFields)


@dataclass(frozen=True, kw_only=True)
class Job:
    """`n` replies to each of `prompts`. A prompt is a list of messages, a text or a list of token ids."""

    prompts: list[Any]
    #: The fields of SamplingParams that the request sets, constraints included.
    sampling: Json = field(default_factory=dict)
    n: int = 1
    prediction: str | None = None

    # For messages.
    tools: list[Json] | None = None
    #: "none" hides the tools.
    tool_choice: Literal["auto", "none", "required"] = "auto"
    #: The one tool that must be called.
    tool_name: str | None = None
    parallel_tool_calls: bool = True
    think: Think = None
    template_args: Json | None = None
    continue_final_message: bool = False

    #: For texts.
    parse_special: bool = False

    @property
    def size(self) -> int:
        return len(self.prompts) * self.n

    async def start(self, index: int, served: Served) -> Generation:
        """Queue one of the replies. Those to one prompt take successive seeds."""
        which, repeat = divmod(index, self.n)
        options = {**served.defaults.sampling, **self.sampling}
        if options.get("seed") is not None:
            options["seed"] = (options["seed"] + repeat) % 2**64
        if options.get("json_schema") is None:
            params = SamplingParams(**options)
        else:  # It copies the schema.
            params = await asyncio.to_thread(SamplingParams, **options)
        return await self._generate(which, params, served)

    async def check(self, which: int, served: Served) -> None:
        """Raise what a reply to that prompt would, and queue nothing."""
        await self._generate(which, SamplingParams(max_tokens=0), served)

    async def count_tokens(self, served: Served) -> int:
        """Those of the first prompt."""
        return await served.engine.acount_tokens(self.prompts[0], **self._prompt_options(0, served.defaults))

    async def _generate(self, which: int, params: SamplingParams, served: Served) -> Generation:
        options = self._prompt_options(which, served.defaults) | self._call_options
        return await served.engine.agenerate(
            self.prompts[which], params, prediction=self.prediction, **options
        )

    @cached_property
    def _call_options(self) -> Json:
        if self.tool_name is None:
            if self.tool_choice == "required":
                return {"tool_choice": "required", "parallel_tool_calls": self.parallel_tool_calls}
            return {}  # It takes no grammar to end a free reply at its first call: `Choice` does that.
        if self.tool_name not in ("auto", "none", "required"):
            return {"tool_choice": self.tool_name}
        # The engine would take this name for a mode, so it is offered the one tool.
        tools = [tool for tool in self.tools or () if tool["function"]["name"] == self.tool_name]
        return {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}

    def _prompt_options(self, which: int, defaults: Defaults) -> Json:
        prompt = self.prompts[which]
        if isinstance(prompt, str):
            return {"parse_special": self.parse_special}
        if not prompt or not isinstance(prompt[0], Mapping):
            return {}
        return self._template_options(defaults) | {
            "tools": self.tools if self.tools and self.tool_choice != "none" else None,
            "continue_final_message": self.continue_final_message,
        }

    def _template_options(self, defaults: Defaults) -> Json:
        """Whatever a request says about thinking comes before all that the server says."""
        own = self.template_args or {}
        if self.think is None and _SWITCHES.isdisjoint(own):
            return {"think": defaults.think, "template_args": {**defaults.template_args, **own}}
        others = {name: value for name, value in defaults.template_args.items() if name not in _SWITCHES}
        return {"think": self.think, "template_args": others | own}
