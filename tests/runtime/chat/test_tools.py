"""Functions and pydantic models as tools and schemas. Every annotation here is a string."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from datetime import date
from functools import partial
from typing import TYPE_CHECKING, Annotated, Literal

import numpy as np
import pytest
from pydantic import BaseModel, Field, RootModel, validate_call

from monokernel import MonokernelError, SamplingParams
from monokernel.loader.model import load_model
from monokernel.runtime.chat.tools import Offer, schemas_of
from tests.runtime.scripted import TOOLS, ScriptedEngine

if TYPE_CHECKING:
    from decimal import Decimal

GOOGLE = "Tell the tide.\n\nIn metres.\n\nArgs:\n    port: Where.\n\nReturns:\n    The height."
NUMPY = "Tell the tide.\n\nIn metres.\n\nParameters\n----------\nport : str\n    Where."
SPHINX = "Tell the tide.\n\nIn metres.\n\n:param port: Where.\n:returns: The height."


def tide(port: str, day: date, unit: Literal["m", "ft"] = "m", *, hours: list[int] | None = None) -> Decimal:
    """Tell the tide."""


class Port(BaseModel):
    """A place for ships."""

    name: str = Field(description="As on the chart.")
    berths: int = 1


class Route(BaseModel):
    start: Port
    then: Route | None


def about(tool):
    (schema,) = schemas_of([tool])
    assert schema["type"] == "function"
    return schema["function"]


def test_a_function_is_described_by_its_signature_and_docstring():
    properties = {
        "port": {"type": "string"},
        "day": {"type": "string", "format": "date"},
        "unit": {"type": "string", "enum": ["m", "ft"], "default": "m"},
        "hours": {
            "anyOf": [{"type": "array", "items": {"type": "integer"}}, {"type": "null"}],
            "default": None,
        },
    }
    parameters = {"properties": properties, "required": ["port", "day"], "additionalProperties": False}
    found = about(tide)
    assert found == {
        "name": "tide",
        "description": "Tell the tide.",
        "parameters": {"type": "object"} | parameters,
    }
    assert [*found["parameters"]["properties"]] == ["port", "day", "unit", "hours"]


@pytest.mark.parametrize("doc", [GOOGLE, NUMPY, SPHINX])
def test_a_docstrings_arguments_describe_the_parameters(doc):
    def height(port: str): ...

    height.__doc__ = doc
    found = about(height)
    assert found["description"] == "Tell the tide.\n\nIn metres."
    assert found["parameters"]["properties"] == {"port": {"type": "string", "description": "Where."}}


@pytest.mark.parametrize(
    "doc",
    ["Run it.\n\nNote: it is slow.\nUse it so:\n    run()", "Args: none", ":", "Run.\n\n:param", "@ home"],
)
def test_a_docstring_in_no_known_style_is_kept_whole(doc):
    def run(): ...

    run.__doc__ = doc
    assert about(run)["description"] == doc


def test_fields_and_models_may_describe_arguments():
    def moor(port: Port, nights: Annotated[int, Field(ge=1)], note: str = Field("", description="Why.")): ...

    parameters = about(moor)["parameters"]
    assert parameters["properties"] == {
        "port": {"$ref": "#/$defs/Port"},
        "nights": {"type": "integer", "minimum": 1},
        "note": {"type": "string", "default": "", "description": "Why."},
    }
    assert (parameters["required"], parameters["$defs"]["Port"]["required"]) == (["port", "nights"], ["name"])


@pytest.mark.filterwarnings("error")
def test_any_name_and_any_default_will_do():
    def store(json, _id: int, model_config: str, limit: float = math.inf, mark=object(), *rest, **more): ...  # noqa: B008

    parameters = about(store)["parameters"]
    assert [*parameters["properties"]] == ["json", "_id", "model_config", "limit", "mark"]
    assert (parameters["properties"]["json"], parameters["additionalProperties"]) == ({}, True)
    json.dumps(parameters, allow_nan=False)


class Harbour:
    """Look a day up."""

    def __call__(self, day: date): ...

    async def open_on(self, day: date):
        """Look a day up."""


@validate_call
def checked(day: date):
    """Look a day up."""


def looked_up(table: np.ndarray, day: date, cache: Decimal):
    """Look a day up."""


@pytest.mark.parametrize(
    ("tool", "name"),
    [
        (Harbour(), "Harbour"),
        (Harbour().open_on, "open_on"),
        (checked, "checked"),
        (partial(looked_up, np.zeros(1), cache=None), "looked_up"),
    ],
)
def test_a_method_a_wrapper_or_a_partial_offers_only_the_arguments_that_are_left(tool, name):
    found = about(tool)
    assert (found["name"], found["description"]) == (name, "Look a day up.")
    assert found["parameters"]["properties"] == {"day": {"type": "string", "format": "date"}}


def test_a_model_is_a_tool_whose_arguments_are_its_fields():
    properties = {
        "name": {"type": "string", "description": "As on the chart."},
        "berths": {"type": "integer", "default": 1},
    }
    parameters = {"type": "object", "properties": properties, "required": ["name"]}
    assert about(Port) == {"name": "Port", "description": "A place for ships.", "parameters": parameters}


def test_a_model_that_holds_itself_has_its_fields_at_the_top():
    parameters = about(Route)["parameters"]
    assert (parameters["required"], sorted(parameters["$defs"])) == (["start", "then"], ["Port", "Route"])


def test_a_model_or_any_other_type_is_a_schema():
    @dataclass
    class Point:
        x: int

    assert SamplingParams(json_schema=Route).json_schema == Route.model_json_schema()
    assert SamplingParams(json_schema=list[int]).json_schema == {
        "type": "array",
        "items": {"type": "integer"},
    }
    assert SamplingParams(json_schema=Point).json_schema["required"] == ["x"]


def test_a_default_that_json_cannot_spell_does_not_cost_a_model_its_schema():
    class Limit(BaseModel):
        most: float = math.inf

    assert SamplingParams(json_schema=Limit).json_schema["properties"]["most"]["type"] == "number"


def by_place(x: int, /): ...
def of_arrays(table: np.ndarray): ...
def of_unknown(price: Decimal): ...


@pytest.mark.parametrize(
    ("tools", "message"),
    [
        ([lambda: 0], "lambda has no name"),
        ([by_place], "by_place cannot be a tool.* x is positional only"),
        ([of_arrays], "of_arrays cannot be a tool.*ndarray"),
        ([of_unknown], "of_unknown cannot be a tool.*'Decimal' is not defined"),
        ([RootModel[int]], "no fields"),
        ([Harbour], "Harbour cannot be a tool"),
        ([tide, {"name": "tide"}], "2 tools are named tide"),
        ([Port(name="Brest")], "must be a list of"),
        (tide, "must be a list of"),
        (["tide"], "must be a list of"),
    ],
)
def test_what_cannot_be_a_tool_is_refused_with_the_cause(tools, message):
    with pytest.raises(MonokernelError, match=message):
        schemas_of(tools)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([tide], "tides"), r"'tides' .* not offered. Name one of \['tide'\]"),
        (([], "required"), "Give tools"),
        (([tide], tide), "tool_choice must be"),
        (([tide], "auto", "no"), "parallel_tool_calls must be True or False"),
    ],
)
def test_a_choice_that_cannot_be_met_is_refused(arguments, message):
    with pytest.raises(MonokernelError, match=message):
        Offer.of(*arguments)


def test_the_template_is_shown_a_function_among_schemas_and_its_call_is_parsed(tiny_model):
    template = (
        "{% for tool in tools %}{{ tool.function.description }}{% endfor %}<tool_call>{# tool_calls #}:"
    )
    engine = ScriptedEngine(load_model(tiny_model, chat_template=template))
    engine.say('<tool_call>{"name": "tide", "arguments": {"port": "Brest"}}</tool_call>')
    reply = engine.generate([{"role": "user", "content": "?"}], tools=[*TOOLS, tide, Port]).result()
    assert engine.spell(engine.fake.seen).startswith("Tells the time.Tell the tide.A place for ships.")
    assert [(call["name"], call["arguments"]) for call in reply.tool_calls] == [("tide", {"port": "Brest"})]
