"""What every client is asked to do. Each value has a few choices, so any valid reply is short."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from tests.runtime.server.reciter import call

CAPITAL = "What is the capital of France? Answer in one sentence."
PARIS = "The capital of France is Paris."
TIDE = "When is high tide in Brest?"
CALL = call("tide", port="Brest")
RESULT = "High tide in Brest is at 06:42."
ANSWER = "It is at 06:42."
CITY_JSON = '{"name": "Paris", "coastal": false}'

Port = Literal["Brest", "Calais"]


class City(BaseModel):
    """A city."""

    model_config = ConfigDict(extra="forbid")

    name: Literal["Paris", "Lyon"]
    coastal: bool


class Tide(BaseModel):
    """Tells when the tide is high."""

    model_config = ConfigDict(extra="forbid", title="tide")

    port: Port


def tide(port: Port) -> str:
    """Tells when the tide is high.

    Args:
        port: The name of a port.
    """
    return f"High tide in {port} is at 06:42."


FUNCTION = {"name": "tide", "description": Tide.__doc__, "parameters": Tide.model_json_schema()}
TOOLS = [{"type": "function", "function": FUNCTION}]


def user(text):
    return [{"role": "user", "content": text}]


def holds_the_result(prompt):
    """Whether the model read its own call, and then the tool's result."""
    return f"{CALL}<|im_end|>\n<|im_start|>user\n<tool_response>\n{RESULT}\n</tool_response>" in prompt
