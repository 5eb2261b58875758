"""A trained mixture of experts on the cpu device, which takes 7 GB of memory for it."""

import json
import re

import pytest

from monokernel.loader.model import load_model
from tests.cli.processes import start
from tests.loader.oracles import llama, llama_tokenize, on_hub
from tests.loader.test_llama_cpp import awkward_text
from tests.runtime.server.harness import in_a_process

pytestmark = pytest.mark.slow

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get the current weather in a city.", "parameters": CITY}
#: The model knows licences by heart, which would leave little to compare.
TEXT = (
    "The harbour office opens an hour before the first ferry, and the clerk begins by copying the day's "
    "tides onto a slate beside the door. Fishermen read it on their way down to the quay, although most of "
    "them could tell the height of the water from the smell of the mud. In winter the list of boats is "
    "short. A trawler comes in for ice, a dredger waits for a spare part, and the lifeboat goes out on "
    "Tuesdays to practise. In summer there are yachts from five countries, whose owners want fuel, showers "
    "and a forecast that suits their plans. The clerk gives them the first two. Last August a storm broke "
    "three moorings in one night, and the council spent the autumn arguing about who should pay for new "
    "chains. In the end the money came from the car park, where the price of a ticket has since doubled. "
    "Nobody has complained, because the machine that sells the tickets has been out of order since "
    "Christmas, and the man who mends it lives on the mainland and is afraid of the sea."
)


@pytest.fixture(scope="module")
def granite():
    return load_model(on_hub(GRANITE))


def output_of(*arguments):
    with start(*arguments, "-m", GRANITE, "--device", "cpu") as process:
        output, log = process.communicate()
    assert process.returncode == 0, log.decode()
    return output.decode()


def test_it_answers_a_question(granite):
    assert "Paris" in output_of("generate", "--temp", 0, "-n", 16, "What is the capital of France?")


def test_its_ids_are_llama_tokenizes(granite):
    text = awkward_text() + "<|start_of_role|>user<|end_of_role|>Hi<|end_of_text|>\n"
    assert granite.tokenizer.encode_prompt(text, special=True) == llama_tokenize(granite.path, text)


def test_its_ids_are_those_of_its_own_tokenizer(granite):
    theirs = pytest.importorskip("transformers").PreTrainedTokenizerFast.from_pretrained(GRANITE)
    assert granite.tokenizer.encode_prompt(awkward_text()) == theirs.encode(awkward_text())


def test_its_perplexity_is_within_a_hundredth_of_llama_cpps_on_the_same_file(granite, tmp_path):
    (tmp_path / "text").write_text(TEXT)
    options = ("-f", tmp_path / "text", "-c", 96, "--chunks", 2)
    printed = llama("llama-perplexity", "-m", granite.path, *options, "-b", 96, "-t", 1)
    theirs = float(re.search(r"\[2\]([\d.]+)", printed)[1])
    ours = json.loads(output_of("perplexity", *options, "--json"))["perplexity"]
    print(f"{ours:.4f} beside llama.cpp's {theirs}")
    assert ours == pytest.approx(theirs, rel=0.01)


def test_it_completes_a_tool_call_through_the_server(granite):
    messages = [{"role": "user", "content": "What is the weather in Boston?"}]
    fields = {"tools": [{"type": "function", "function": WEATHER}], "temperature": 0, "max_tokens": 64}
    with in_a_process(GRANITE, "--device", "cpu") as clients:
        first = clients.chat(messages, **fields)
        asking = first.choices[0]
        (call,) = asking.message.tool_calls
        assert (asking.finish_reason, call.function.name) == ("tool_calls", "get_weather")
        assert json.loads(call.function.arguments) == {"city": "Boston"}

        result = {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17, "sky": "cloudy"}'}
        second = clients.chat([*messages, asking.message, result], **fields)
        assert "17" in second.choices[0].message.content and second.choices[0].finish_reason == "stop"
        assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens
