"""The official client against the server that the main job leaves running."""

from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest

from conftest import QUESTION, REAL_MODEL, fixture_of

MESSAGES = [{"role": "user", "content": QUESTION}]


@pytest.fixture(scope="module")
def client(main_job):
    return openai.OpenAI(base_url=main_job[2], api_key="unused", max_retries=0)


def chat(client, text, **settings):
    return client.chat.completions.create(model=REAL_MODEL, messages=[{"role": "user", "content": text}], **settings)


def test_models(client):
    [model] = client.models.list()
    assert model.id == "SmolLM2-135M-Instruct-iq4_nl" == client.models.retrieve(model.id).id


def test_chat_is_the_same_streamed_or_not(client):
    whole = chat(client, QUESTION, temperature=0)
    assert "Paris" in whole.choices[0].message.content and whole.choices[0].finish_reason == "stop"
    *chunks, last = chat(client, QUESTION, temperature=0, stream=True, stream_options={"include_usage": True})
    assert chunks[0].choices[0].delta.role == "assistant" and chunks[-1].choices[0].finish_reason == "stop"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.choices[0].message.content
    assert last.choices == [] and last.usage.total_tokens == whole.usage.total_tokens
    assert last.usage.prompt_tokens_details.cached_tokens == 32


def test_completions_take_text_or_ids(client):
    case, settings = fixture_of("real")["texts"][0], {"model": REAL_MODEL, "temperature": 0, "max_tokens": 12}
    from_text = client.completions.create(prompt=case["text"], **settings)
    from_ids = client.completions.create(prompt=case["ids"], stream=True, **settings)
    assert from_text.choices[0].text == "".join(chunk.choices[0].text for chunk in from_ids) != ""
    assert from_text.usage.prompt_tokens == len(case["ids"])


def test_no_part_of_a_stop_string_is_streamed(client):
    settings = {"model": REAL_MODEL, "prompt": "1, 2, 3, 4, 5, 6,", "temperature": 0, "max_tokens": 30}
    chunks = list(client.completions.create(stop=["9, 10"], stream=True, **settings))
    assert "".join(chunk.choices[0].text for chunk in chunks) == " 7, 8, "
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_ignore_eos_runs_to_the_limit(client):
    reply = chat(client, QUESTION, temperature=0, max_completion_tokens=90, extra_body={"ignore_eos": True})
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (90, "length")


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"temperature": 1.3, "top_p": 0.9, "seed": 7}])
def test_eight_concurrent_requests_get_what_each_gets_alone(client, sampling):
    def ask(index):
        prompt = f"Tell me about the number {index}. " + "Be thorough. " * 20 * index
        return chat(client, prompt, max_tokens=40, **sampling).choices[0].message.content

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(ask, range(8)))
    assert together == [ask(index) for index in range(8)]
    assert len(set(together)) > 1


def test_a_copied_passage_is_guessed_ahead(client):
    passage = "The quick brown fox jumps over the lazy dog, and then it runs far away into the woods. "
    reply = client.completions.create(model=REAL_MODEL, prompt=passage * 3 + "The", temperature=0, max_tokens=38)
    assert ("The" + reply.choices[0].text).startswith(passage)
    assert reply.usage.completion_tokens_details.accepted_prediction_tokens > 0


def test_errors_are_the_clients_own(client):
    with pytest.raises(openai.BadRequestError, match=r"has 90\d\d tokens, but the context holds 8192") as refusal:
        chat(client, "word " * 9000, stream=True)
    assert refusal.value.code == "context_length_exceeded"
    with pytest.raises(openai.NotFoundError, match="gpt-4"):
        client.completions.create(model="gpt-4", prompt="a")
    with pytest.raises(openai.BadRequestError, match="has 150000 bytes, but a context of 8192 takes at most"):
        client.completions.create(model=REAL_MODEL, prompt=" " * 150_000)


def test_samples_and_logprobs_have_the_clients_types_whole_and_streamed(client):
    settings = {"model": REAL_MODEL, "messages": MESSAGES, "max_tokens": 12, "seed": 3, "n": 3}
    settings |= {"logprobs": True, "top_logprobs": 2, "frequency_penalty": 0.3, "logit_bias": {"0": -100}}
    whole, streamed = client.chat.completions.create(**settings), [[], [], []]
    for chunk in client.chat.completions.create(**settings, stream=True):
        [choice] = chunk.choices
        streamed[choice.index] += choice.logprobs.content if choice.logprobs else []
    assert [choice.logprobs.content for choice in whole.choices] == streamed
    assert whole.usage.completion_tokens == sum(map(len, streamed))
    for choice, tokens in zip(whole.choices, streamed, strict=True):
        assert b"".join(bytes(token.bytes) for token in tokens).decode() == choice.message.content
        assert all(token.logprob <= token.top_logprobs[0].logprob <= 0 for token in tokens)


def test_an_echo_scores_the_prompt_as_the_reply_was_scored(client):
    settings = {"model": REAL_MODEL, "temperature": 0, "logprobs": 1}
    [reply] = client.completions.create(**settings, prompt="Paris, café", max_tokens=4).choices
    [echo] = client.completions.create(**settings, prompt="Paris, café" + reply.text, max_tokens=0, echo=True).choices
    assert echo.text == "Paris, café" + reply.text and echo.logprobs.token_logprobs[0] is None
    assert echo.logprobs.token_logprobs[-4:] == reply.logprobs.token_logprobs
    assert [
        echo.text[at:].startswith(token)
        for at, token in zip(echo.logprobs.text_offset, echo.logprobs.tokens, strict=True)
    ] == [True] * len(echo.logprobs.tokens)


def test_the_client_parses_a_structured_reply(client):
    class Capital(pydantic.BaseModel):
        city: Literal["Paris", "Rome"]
        rivers: int = pydantic.Field(ge=0, le=9)

    reply = client.chat.completions.parse(model=REAL_MODEL, messages=MESSAGES, response_format=Capital, temperature=0)
    assert reply.choices[0].message.parsed.city == "Paris"
