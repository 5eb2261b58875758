"""The published templates are the oracle: what one renders for a call must be read back, and be allowed."""

import json
import os
import re
from functools import cache, partial
from pathlib import Path

import pytest

from monokernel.loader.text.template import ChatTemplate
from tests.runtime.constraints.speakers import Speaker, byte_tokenizer, calls_of, tool

pytestmark = pytest.mark.slow

#: By the start of a file's name.
FAMILIES = {
    "Hermes": "Bielik HuggingFaceTB-SmolLM3 MiMo NousResearch-Hermes-2 NousResearch-Hermes-3 Qwen-QwQ "
    "Qwen-Qwen2.5 Qwen-Qwen3 ibm-granite-granite-4",
    "Qwen XML": "Qwen3-Coder Qwen3.5 NVIDIA-Nemotron-3 StepFun3.5 stepfun-ai",
    "Seed-OSS": "ByteDance",
    "Llama 3": "meta-llama-Llama-3.1 meta-llama-Llama-3.2 meta-llama-Llama-3.3",
    "Mistral": "Mistral-Small mistralai-Ministral mistralai-Mistral-Nemo unsloth-mistral",
    "Granite 3": "ibm-granite-granite-3.3",
    "DeepSeek R1": "deepseek-ai-DeepSeek-R1-Distill-Llama deepseek-ai-DeepSeek-R1-Distill-Qwen "
    "llama-cpp-deepseek",
    "DeepSeek V3.1": "deepseek-ai-DeepSeek-V3.1",
    "DeepSeek V3.2": "deepseek-ai-DeepSeek-V3.2",
    "Gemma 4": "google-gemma-4-31B-it. google-gemma-4-31B-it-interleaved",
    "Harmony": "openai-gpt-oss",
    "Solar": "upstage",
    "GLM-4.6": "GLM-4.6",
    "GLM-4.7": "GLM-4.7",
    "MiniMax": "MiniMax",
    "Kimi K2": "Kimi-K2-Instruct Kimi-K2-Thinking moonshotai",
    "Command R7B": "CohereForAI-c4ai-command-r7b",
    "Command R+": "CohereForAI-c4ai-command-r-plus",
    "Nemotron 2": "NVIDIA-Nemotron-Nano",
    "Apriel": "Apriel unsloth-Apriel",
    "Apertus": "Apertus",
    "Functionary 3.1": "meetkai-functionary-medium-v3.1",
    "Functionary 3.2": "meetkai-functionary-medium-v3.2",
    "FireFunction": "fireworks",
    "GigaChat 3.1": "GigaChat3.1",
    "LFM2": "LFM2-8B LFM2.5",
}
FAMILY_OF = {name: family for family, names in FAMILIES.items() for name in names.split()}
_TAG = re.compile(
    r"""<[|｜][^<>\s{}'+]*>|<\w+\|>|</?(?:think|tool_call|arg_\w+|seed:\w+|SPECIAL_\d+)>|\[/?[A-Z_]{4,}\]|\[e~\["""
)

ASK = {"role": "user", "content": "Question"}
TYPES = {"city": "string", "code": "string", "days": "integer", "hours": "array", "units": "object"}
PROPERTIES = {key: {"type": type, "description": "A part."} for key, type in TYPES.items()}
PROPERTIES["hours"] |= {"items": {"type": "number"}}
PROPERTIES["units"] |= {"properties": {"a": {"type": "string"}}, "additionalProperties": {"type": "string"}}
TOOLS = [
    tool("tide", {"type": "object", "properties": PROPERTIES, "required": ["city"]}),
    tool("tide_table", {"type": "object", "properties": {"all": {"type": "boolean", "description": "All."}}}),
]
LOOSE = [tool(each["function"]["name"], each["function"]["parameters"], False) for each in TOOLS]
TIDE = ("tide", {"city": 'Bre"st\n{é}', "code": "29200", "days": 2, "hours": [1, 2.5], "units": {"a": "m"}})


@cache
def published(name):
    folder = os.environ.get("MONOKERNEL_TEMPLATES")
    if not folder:
        pytest.skip("Set MONOKERNEL_TEMPLATES to models/templates of https://github.com/ggml-org/llama.cpp")
    (path,) = Path(folder).glob(f"{name}*")
    source = path.read_text()
    tags = [*_TAG.findall(source.replace("｜DSML｜", " ")), "｜DSML｜"]
    ends = (
        "<|END_OF_TURN_TOKEN|>",
        "<|message_sep|>",
        "<seed:eos>",
        "<SPECIAL_12>",
        "[e~[",
        "<|assistant_end|>",
    )
    tokenizer = byte_tokenizer(tags, next((end for end in ends if end in source), "</s>"))
    return ChatTemplate(source, tokenizer), Speaker(source, tokenizer)


def rendered(name, message):
    """The prompt and the reply that the template makes of an assistant's message."""
    template, speaker = published(name)
    calls = message.get("tool_calls", ())
    results = [{"role": "tool", "content": "Result", "tool_call_id": call["id"]} for call in calls]
    messages = [ASK, {"role": "assistant", **message}, *results]
    whole = template.encode(messages, tools=TOOLS, add_generation_prompt=bool(results))
    tokenizer = speaker.tokenizer
    prompt = tokenizer.decode(template.encode([ASK], tools=TOOLS), special=True)
    whole = tokenizer.decode(whole, special=True)
    prompt, whole = (text.partition("Question")[2] for text in (prompt, whole))
    start = len(os.path.commonprefix([prompt, whole]))  # noqa: RUF071
    start -= len(re.search(r"(<[^<>]*)?\Z", whole[:start])[0])
    start += len(re.match(r"(</think>|<\|CHATBOT_TOKEN\|>)?", whole[start:])[0])  # These end a prompt.
    ends = [tokenizer.vocabulary.tokens[token] for token in tokenizer.vocabulary.end_tokens]
    ends = "|".join(
        map(
            re.escape,
            [
                *ends,
                "<|observation|>",
                "<|user|>",
                "<|tool_response|>",
                "<｜tool▁outputs",
                "[Result",
                "<|START_OF_TURN",
            ],
        )
    )
    return whole[:start], re.split(ends, whole[start:])[0]


def message_of(*calls):
    functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
    return {"tool_calls": [{"id": f"call0000{n}", "function": f} for n, f in enumerate(functions)]}


def as_the_grammar_has_it(name, text):
    """The few ways in which a template departs from the grammar."""
    if name == "ByteDance":  # It prints an object as Python does.
        text = text.replace("{'a': 'm'}", '{"a": "m"}')
    text = text.replace("True", "true")  # So do a few others, for a truth value.
    if name.endswith("Distill-Llama") and not text.endswith("calls▁end｜>"):  # It leaves a lone call open.
        text += "<｜tool▁calls▁end｜>"
    if name.endswith("r-plus"):  # It indents.
        calls = map(partial(json.dumps, ensure_ascii=False), json.loads(text.split("```")[1][4:]))
        text = "Action:\n```json\n[\n    " + ",\n    ".join(calls) + "\n]\n```"
    return text.rstrip() if name in ("GLM-4.6", "openai-gpt-oss") else text.strip()


@pytest.mark.parametrize("name", FAMILY_OF)
def test_a_rendered_call_is_read_back_and_allowed(name):
    _, speaker = published(name)
    assert (speaker.format.family.name, speaker.format.known) == (FAMILY_OF[name], True)
    prompt, text = rendered(name, message_of(TIDE))
    reply = speaker.parse(text, tools=LOOSE, prompt=prompt)
    assert (calls_of(reply), reply.text.strip(), reply.reasoning) == ([TIDE], "", ""), (prompt, text)
    text = as_the_grammar_has_it(name, text)
    assert calls_of(speaker.parse(text, tools=TOOLS, prompt=prompt)) == [TIDE]
    for choice in ("auto", "required", "tide"):
        assert speaker.allows(text, tools=TOOLS, choice=choice, prompt=prompt), (prompt, text)


@pytest.mark.parametrize("name", FAMILY_OF)
def test_two_rendered_calls_are_read_back_and_allowed(name):
    _, speaker = published(name)
    calls = [("tide_table", {"all": True}), ("tide", {"city": "Brest"})]
    prompt, text = rendered(name, message_of(*calls))
    if FAMILY_OF[name] in ("Llama 3", "Harmony", "GigaChat 3.1"):  # A message of theirs holds one call.
        calls = calls[:1]
    assert calls_of(speaker.parse(text, tools=LOOSE, prompt=prompt)) == calls, (prompt, text)
    text = as_the_grammar_has_it(name, text)
    assert speaker.allows(text, tools=TOOLS, choice="required", prompt=prompt), (prompt, text)
    assert speaker.allows(text, tools=TOOLS, parallel=False, prompt=prompt) == (len(calls) == 1)


@pytest.mark.parametrize("name", FAMILY_OF)
def test_rendered_reasoning_is_kept_apart_from_the_answer(name):
    _, speaker = published(name)
    inline = name.endswith("Nemotron-Nano")  # Its template knows reasoning only as a part of the content.
    content = "Because\n</think>\n\nAnswer" if inline else "Answer"
    prompt, text = rendered(name, {"content": content, "reasoning_content": "Because"})
    if name.startswith("Apriel"):  # Its template leaves out what its prompt has.
        prompt += "Here are my reasoning steps:\n"
    reply = speaker.parse(text, tools=TOOLS, prompt=prompt)
    assert (reply.reasoning.strip(), reply.text.strip()) == ("Because" * ("Because" in text), "Answer"), (
        prompt,
        text,
    )
    assert speaker.allows(text, regex=r"\s*Answer\s*", prompt=prompt), (prompt, text)


@pytest.mark.parametrize("name", ["GigaChat3-10B", "google-gemma-2", "microsoft-Phi-3.5", "llama-cpp-rwkv"])
def test_the_other_templates_are_not_taken_for_a_family(name):
    assert not published(name)[1].format.known
