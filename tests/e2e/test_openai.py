import openai
import pytest

# The client marks plain completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
COLOURS = "red green blue\nred green blue\nred green blue\nred green blue\n"


def chat(client, messages=QUESTION, **options):
    return client.chat.completions.create(model="smol", messages=messages, **{"temperature": 0} | options)


def test_a_chat_is_answered(client):
    reply = chat(
        client,
        logprobs=True,
        top_logprobs=2,
        stop=None,
        seed=None,
        response_format={"type": "text", "json_schema": None},
    )
    (choice,) = reply.choices
    assert "Paris" in choice.message.content
    assert (reply.object, reply.model, choice.finish_reason) == ("chat.completion", "smol", "stop")
    assert reply.usage.total_tokens == reply.usage.prompt_tokens + len(choice.logprobs.content)
    assert b"".join(bytes(entry.bytes) for entry in choice.logprobs.content[:-1]).decode() == choice.message.content
    assert all(entry.top_logprobs[0].logprob == entry.logprob for entry in choice.logprobs.content)
    assert reply.metadata["weight_versions"] == [
        {"version": "default", "start": 0, "end": reply.usage.completion_tokens}
    ]


def test_a_streamed_chat_equals_the_whole_one(client):
    whole = chat(client, max_completion_tokens=6)
    *chunks, last = chat(client, max_completion_tokens=6, stream=True, stream_options={"include_usage": True})
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole.choices[0].message.content
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert last.usage.prompt_tokens_details.cached_tokens == 32
    assert len({chunk.id for chunk in chunks}) == 1


def test_seeded_samples_differ_repeat_and_share_one_prompt(client):
    options = {"messages": [{"role": "user", "content": "Tell a story."}], "max_tokens": 10, "seed": 5}
    whole = chat(client, n=3, temperature=1.2, **options)
    with client.chat.completions.stream(model="smol", n=3, temperature=1.2, **options) as stream:
        streamed = stream.until_done().current_completion_snapshot
    texts = [choice.message.content for choice in whole.choices]
    assert len(set(texts)) == 3
    assert [choice.message.content for choice in streamed.choices] == texts
    assert whole.usage.prompt_tokens == chat(client, **options | {"max_tokens": 1}).usage.prompt_tokens


@pytest.mark.parametrize(
    ("stop", "text", "reason"), [("een blu", "red gr", "stop"), ("blue sky", "red green blue", "length")]
)
def test_text_that_may_be_a_stop_is_held_back(client, stop, text, reason):
    options = {"model": "smol", "prompt": COLOURS, "temperature": 0, "max_tokens": 3, "stop": stop}
    (whole,) = client.completions.create(**options).choices
    assert (whole.text, whole.finish_reason) == (text, reason)
    assert "".join(chunk.choices[0].text for chunk in client.completions.create(stream=True, **options)) == text


def test_echo_scores_token_prompts_as_an_evaluation_harness_asks(client, smol):
    texts = ["The capital of France is Paris", "The capital of France is cheese"]
    prompts = smol.post("/tokenize", {"prompt": texts}).json()["tokens"]
    reply = client.completions.create(model="smol", prompt=prompts, max_tokens=1, temperature=0, logprobs=1, echo=True)
    right, wrong = (choice.logprobs for choice in reply.choices)
    assert right.token_logprobs[0] is None and right.top_logprobs[0] is None
    assert right.top_logprobs[-2] == {" Paris": right.token_logprobs[-2]}
    assert wrong.token_logprobs[-2] < right.token_logprobs[-2] - 3
    for choice, text in zip(reply.choices, texts, strict=True):
        assert choice.text.startswith(text) and choice.text == "".join(choice.logprobs.tokens)
        assert choice.logprobs.text_offset[-1] == len(text)
    scored = client.completions.create(model="smol", prompt=texts[0], max_tokens=0, logprobs=0, echo=True).choices[0]
    assert (scored.text, scored.logprobs.token_logprobs) == (texts[0], right.token_logprobs[:-1])


def test_a_completion_is_sixteen_tokens_by_default_and_can_count_as_it_goes(client):
    extra = {"ignore_eos": True, "return_token_ids": True, "stream_options": {"continuous_usage_stats": True}}
    count = 0
    for chunk in client.completions.create(model="smol", prompt="One", stream=True, extra_body=extra):
        count += len(chunk.choices[0].token_ids)
        assert chunk.usage.completion_tokens == count
    assert count == 16


def test_each_form_of_a_message_gives_the_same_prompt(client, smol):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}

    def conversation(wrap, nothing):
        messages = [{"role": role, "content": wrap(role)} for role in ("system", "user", "assistant", "user")]
        return [*messages, {"role": "assistant", "content": nothing, "tool_calls": [call]}]

    plain, parts = conversation(str, ""), conversation(lambda text: [{"type": "text", "text": text}], None)
    expected = smol.post("/tokenize", {"messages": plain}).json()["tokens"]
    for messages in (plain, parts):
        assert (
            chat(client, messages, max_tokens=1, extra_body={"return_token_ids": True}).choices[0].prompt_token_ids
            == expected
        )


def test_the_last_message_can_be_continued(client):
    messages = [*QUESTION, {"role": "assistant", "content": "The capital of France is"}]
    extra = {"continue_final_message": True, "return_meta_info": True}
    (choice,) = chat(client, messages, max_tokens=1, extra_body=extra).choices
    assert (choice.message.content, choice.meta_info["completion_tokens"]) == (" Paris", 1)


def test_errors_arrive_as_the_clients_own_exceptions(client):
    with pytest.raises(openai.BadRequestError, match="maximum context length is 8192 tokens") as refusal:
        client.completions.create(model="m", prompt="Hi", max_tokens=9000, stream=True)
    assert (refusal.value.param, refusal.value.code) == ("max_tokens", "context_length_exceeded")
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("another")


def test_the_model_is_listed(client):
    (card,) = client.models.list()
    assert (card.id, card.owned_by, card.max_model_len) == ("smol", "sglang", 8192)
    assert client.models.retrieve("smol").id == "smol"
