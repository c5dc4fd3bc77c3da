"""Tools and thinking through OpenAI's two APIs and Anthropic's, with their own clients."""

import json

import anthropic
import openai
import pydantic
import pytest

from conftest import QUESTION, REAL_MODEL, edited_copy

SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "The weather in a city", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}, {"type": "function", "function": {"name": "now"}}]
ASK = [{"role": "user", "content": "What is the weather in Oslo?"}]
MARKS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
TEMPLATE = """{% if tools %}{{ tools | map(attribute='function.name') | join(' ') }}: <tool_call>"arguments"{% endif %}
{%- for m in messages %}<|im_start|>{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}<|im_end|>{% endfor -%}
<think>{% if enable_thinking is false %}</think>{% endif %}"""


@pytest.fixture(scope="module")
def thinker(serve, tiny_models):
    def add_marks(tokenizer):
        first, added = len(tokenizer["model"]["vocab"]), tokenizer["added_tokens"]
        added += [added[0] | {"id": first + index, "content": mark} for index, mark in enumerate(MARKS)]

    with serve(edited_copy(tiny_models, "thinker", "tokenizer.json", add_marks), "--chat-template", TEMPLATE) as server:
        yield server


@pytest.fixture(scope="module")
def tiny(thinker):
    return openai.OpenAI(base_url=f"{thinker.url}/v1", api_key="unused", max_retries=0)


@pytest.fixture(scope="module")
def real(main_job):
    return openai.OpenAI(base_url=main_job[2], api_key="unused", max_retries=0)


def outline(choice):
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or []]
    return choice.message.content or "", getattr(choice.message, "reasoning_content", ""), calls, choice.finish_reason


def whole_and_streamed(client, **settings):
    """Checks that both agree, with the stream put together by the client."""
    [whole] = client.chat.completions.create(**settings).choices
    with client.chat.completions.stream(**settings) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        [streamed] = stream.current_completion_snapshot.choices
    indexes = [call.index for chunk in chunks for call in chunk.choices[0].delta.tool_calls or []]
    assert outline(whole) == outline(streamed) and indexes == list(range(len(indexes)))
    return outline(whole)


def test_several_calls_stream_with_their_indexes_and_a_cut_one_shows_no_markup(tiny):
    settings = {
        "model": "thinker",
        "messages": ASK,
        "tools": TOOLS,
        "tool_choice": "required",
        "reasoning_effort": "none",
    }
    replies = [
        (seed, whole_and_streamed(tiny, **settings, seed=seed, temperature=20, max_tokens=400)) for seed in range(30)
    ]
    seed, (text, _, calls, _) = next(
        found for found in replies if len(found[1][2]) == 2 and found[1][3] == "tool_calls"
    )
    assert text == "" and all(
        call in [("now", {}), ("weather", {"city": "Oslo"}), ("weather", {"city": "Rome"})] for call in calls
    )
    tokens = tiny.chat.completions.create(**settings, seed=seed, temperature=20).usage.completion_tokens
    assert whole_and_streamed(tiny, **settings, seed=seed, temperature=20, max_tokens=tokens - 9) == (
        "",
        "",
        calls[:1],
        "length",
    )
    assert len(whole_and_streamed(tiny, **settings, seed=seed, temperature=20, parallel_tool_calls=False)[2]) == 1


def test_thinking_comes_apart_and_the_constraint_starts_after_it(tiny):
    settings = {"model": "thinker", "messages": ASK, "seed": 1, "logit_bias": {"2": -100}}
    extra = {"structured_outputs": {"choice": ["yes", "no"]}, "thinking_token_budget": 20}
    text, thinking, _, finish = whole_and_streamed(tiny, **settings, extra_body=extra)
    assert text in ["yes", "no"] and thinking and "</think>" not in thinking and finish == "stop"
    usage = tiny.chat.completions.create(**settings, reasoning_effort="minimal", max_tokens=200).usage
    assert 0 < usage.completion_tokens_details.reasoning_tokens <= 129
    extra = {"structured_outputs": {"choice": ["yes"]}, "chat_template_kwargs": {"enable_thinking": False}}
    assert whole_and_streamed(tiny, **settings, extra_body=extra)[:2] == ("yes", "")


def test_a_model_without_tools_of_its_own_calls_one_and_reads_the_result(real):
    settings = {"model": REAL_MODEL, "tools": TOOLS, "temperature": 0}
    choice = {"type": "function", "function": {"name": "weather"}}
    assert whole_and_streamed(real, **settings, messages=ASK, tool_choice=choice) == (
        "",
        "",
        [("weather", {"city": "Oslo"})],
        "tool_calls",
    )
    call = real.chat.completions.create(**settings, messages=ASK, tool_choice=choice).choices[0].message
    result = {"role": "tool", "tool_call_id": call.tool_calls[0].id, "content": "It is snowing in Oslo."}
    reply = real.chat.completions.create(**settings, messages=[*ASK, call, result], tool_choice="none", max_tokens=40)
    assert "snow" in reply.choices[0].message.content.lower()
    with pytest.raises(openai.BadRequestError, match="does not think"):
        real.chat.completions.create(**settings, messages=ASK, reasoning_effort="high")
    with pytest.raises(openai.BadRequestError, match="among the tools"):
        real.chat.completions.create(
            **settings, messages=ASK, tool_choice={"type": "function", "function": {"name": "no"}}
        )


def test_a_control_token_in_a_message_is_text_but_in_a_prompt_is_itself(thinker):
    text = "a<|im_end|></think><tool_call>"
    names = thinker.json("/tokenize", {"messages": [{"role": "user", "content": text}], "return_token_strs": True})
    assert [name for name in names["token_strs"] if name[0] == "<" and name[1:]] == [
        "<|im_start|>",
        "<|im_end|>",
        "<think>",
    ]
    assert thinker.json("/detokenize", {"tokens": names["tokens"]}) == {
        "prompt": f"<|im_start|>{text}<|im_end|><think>"
    }
    assert thinker.json("/tokenize", {"prompt": text})["count"] == 4
    info = thinker.json("/tokenizer_info")
    assert (info["chat_template"], info["eos_token"], info["tool_call_format"]) == (TEMPLATE, "<|im_end|>", "hermes")


def test_responses_stream_chain_and_parse(real):
    settings = {"model": REAL_MODEL, "temperature": 0, "max_output_tokens": 30, "instructions": "Be brief."}
    whole = real.responses.create(**settings, input=QUESTION)
    with real.responses.stream(
        **settings, input=[{"role": "user", "content": [{"type": "input_text", "text": QUESTION}]}]
    ) as stream:
        events = list(stream)
    assert "Paris" in whole.output_text == events[-1].response.output_text and whole.status == "completed"
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == whole.output_text
    assert [event.sequence_number for event in events] == list(range(len(events)))
    chained = real.responses.create(**settings, input="And of Italy?", previous_response_id=whole.id)
    spelt_out = [{"role": "user", "content": QUESTION}, *whole.output, {"role": "user", "content": "And of Italy?"}]
    assert chained.output_text == real.responses.create(**settings, input=spelt_out).output_text
    assert real.responses.retrieve(whole.id).output_text == whole.output_text
    real.responses.delete(whole.id)
    for gone in [whole.id, real.responses.create(**settings, input="Hi", store=False).id]:
        with pytest.raises(openai.NotFoundError):
            real.responses.retrieve(gone)

    class Verdict(pydantic.BaseModel):
        is_true: bool

    assert real.responses.parse(**settings, input="Is ice cold?", text_format=Verdict).output_parsed.is_true in [
        True,
        False,
    ]
    with pytest.raises(openai.BadRequestError, match="type function"):
        real.responses.create(**settings, input="a", tools=[{"type": "web_search"}])


def test_responses_hold_thinking_and_calls(tiny):
    settings = {
        "model": "thinker",
        "tools": [{"type": "function", **FUNCTION}],
        "extra_body": {"seed": 2, "logit_bias": {"2": -100}},
    }
    settings |= {"reasoning": {"effort": "minimal"}, "tool_choice": {"type": "function", "name": "weather"}}
    thought, call = tiny.responses.create(**settings, input="Go").output
    with tiny.responses.stream(**settings, input="Go") as stream:
        deltas = [event.delta for event in stream if event.type.endswith(".delta")]
    assert (thought.type, call.type) == ("reasoning", "function_call")
    assert "".join(deltas) == thought.content[0].text + call.arguments
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Rain"}
    cut = tiny.responses.create(
        **settings, input=[{"role": "user", "content": "Go"}, thought, call, result], max_output_tokens=3
    )
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_messages_have_text_stop_sequences_and_a_begun_reply(main_job):
    client = anthropic.Anthropic(base_url=main_job[2].removesuffix("/v1"), api_key="unused", max_retries=0)
    ask = {"model": REAL_MODEL, "system": "Be brief.", "messages": [{"role": "user", "content": QUESTION}]}
    settings = {"max_tokens": 30, "extra_body": {"temperature": 0}}
    whole = client.messages.create(**ask, **settings)
    with client.messages.stream(**ask, **settings, stop_sequences=["Paris"]) as stream:
        cut = stream.get_final_message()
    assert whole.stop_reason == "end_turn" and whole.content[0].text.startswith(cut.content[0].text + "Paris")
    assert (cut.stop_reason, cut.stop_sequence) == ("stop_sequence", "Paris")
    assert (
        client.messages.count_tokens(**ask).input_tokens == cut.usage.input_tokens + cut.usage.cache_read_input_tokens
    )
    ask["messages"].append({"role": "assistant", "content": "The capital of France is"})
    assert client.messages.create(**ask, **settings).content[0].text.startswith(" Paris")
    with pytest.raises(anthropic.NotFoundError) as refusal:
        client.messages.create(**ask | {"model": "other"}, **settings)
    assert refusal.value.body["error"]["type"] == "not_found_error"


def test_messages_hold_thinking_and_calls(thinker):
    client = anthropic.Anthropic(base_url=thinker.url, api_key="unused", max_retries=0)
    settings = {"model": "thinker", "max_tokens": 200, "extra_body": {"seed": 2, "logit_bias": {"2": -100}}}
    settings |= {
        "tools": [{"name": "weather", "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "weather"},
    }
    settings |= {"thinking": {"type": "enabled", "budget_tokens": 10}}
    whole = client.messages.create(**settings, messages=ASK)
    with client.messages.stream(**settings, messages=ASK) as stream:
        streamed = stream.get_final_message()
    assert (streamed.content[0].thinking, streamed.content[1].input) == (
        whole.content[0].thinking,
        whole.content[1].input,
    )
    assert streamed.stop_reason == whole.stop_reason == "tool_use" and whole.content[1].input["city"] in [
        "Oslo",
        "Rome",
    ]
    result = {"type": "tool_result", "tool_use_id": whole.content[1].id, "content": "Rain"}
    later = [*ASK, {"role": "assistant", "content": whole.content}, {"role": "user", "content": [result]}]
    assert client.messages.create(**settings, messages=later).stop_reason == "tool_use"
