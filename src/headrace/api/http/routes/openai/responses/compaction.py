"""Compaction: the model summarizes a conversation, so that it can go on in less context."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, Final
from uuid import uuid4

from msgspec import Struct
from msgspec.json import encode
from msgspec.structs import replace

from headrace.api.http.routes.conversation import Message
from headrace.api.http.routes.openai.responses.items import Item, ParsedItems, item_type, new_item_id
from headrace.api.http.routes.openai.responses.opaque import pack
from headrace.api.http.routes.openai.responses.stored import in_full_form, lasting_items
from headrace.core.errors import Field, InvalidRequestError, RequestError
from headrace.service.outputs.answer_reader import Text
from headrace.service.outputs.generation import Generation
from headrace.service.outputs.sample import Sample
from headrace.service.protocol.call import Call, Conversation
from headrace.service.protocol.limits import MAX_TOKENIZE_SIZE
from headrace.service.protocol.unimplemented_fields import unsupported
from headrace.service.resources.workers import InputSize
from headrace.service.service import Service

# A summary, and likewise the user messages that are kept beside it, may take this share of the context.
_CONTEXT_SHARE: Final = 1 / 8
_MAX_SUMMARY_TOKENS: Final = 4096
_MAX_CONTEXTS: Final = 4  # the longest input, in multiples of the context length
_TYPICAL_CHARS_PER_TOKEN: Final = 6
_MAX_CHUNK_CHARS: Final = MAX_TOKENIZE_SIZE // 8  # leaves room for JSON's escapes, by which a conversation is measured
# Estimates of a message's role markers and of an image, which save rendering the one and decoding the other.
_MESSAGE_TOKENS: Final = 8
_IMAGE_TOKENS: Final = 1024
# The request's other sampling parameters, such as stop strings and grammars, describe an answer and not a summary.
_KEPT_SAMPLING: Final = (
    *("temperature", "top_p", "top_k", "min_p", "sampling_seed"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
)
_TASK: Final = (
    "Summarize the conversation above in at most {words} words. The assistant will go on from your summary alone. Keep "
    "the user's goals and constraints, what has been done and found, exact names, paths and numbers, and what remains "
    "to be done. Write only the summary."
)


class Summary(Struct, frozen=True):
    text: str
    samples: list[Sample]  # one for each pass of the model
    generation: Generation  # the last pass, which has been closed

    def item(self) -> Item:
        return {"id": new_item_id("compaction"), "type": "compaction", "encrypted_content": pack(self.text)}


class Compactor:
    """Has the model summarize the conversation of one API call.

    The model reads the conversation as a transcript in one user message, without tools, so that it writes a summary
    instead of going on with the task. Clients compact when the context is nearly full, which leaves no room for the
    summary. Such a transcript is read in several passes, and each pass is given the summary of those before it.
    """

    def __init__(self, service: Service, call: Call) -> None:
        service.check_generates()
        if service.args.disaggregation_mode in ("prefill", "decode"):
            raise InvalidRequestError("Compaction does not work on a prefill or decode worker.")
        if call.session:  # The summary would leave out the session's history.
            raise unsupported("session_params")
        self._service = service
        self._call = replace(call, rid=call.rid or uuid4().hex, stream=False)  # One abort must reach every pass.
        self._context = service.info.limits.max_request_tokens
        self._summary_tokens = max(1, min(int(self._context * _CONTEXT_SHARE), _MAX_SUMMARY_TOKENS))
        (prompt,) = call.prompts
        assert isinstance(prompt.source, Conversation)
        self._think, self._template_kwargs = prompt.source.think, prompt.source.template_kwargs
        sampling = {key: value for key, value in prompt.sampling.items() if key in _KEPT_SAMPLING}
        self._output_tokens = self._summary_tokens
        # Reasoning must not use up the summary's tokens. A diffusion model cannot enforce a budget.
        if service.chat.reasoning_parser and not service.info.model.diffusion:
            sampling["custom_params"] = {"thinking_budget": self._summary_tokens // 2}
            self._output_tokens += self._summary_tokens // 2
        sampling["max_new_tokens"] = self._output_tokens
        self._prompt = replace(prompt, sampling=sampling, require_reasoning=False)

    async def summarize(self, transcript: str) -> Summary:
        with self._service.call_in_parts(self._call.rid) as aborts:
            num_tokens = await self._check_length(transcript)
            text, start = "", 0
            samples: list[Sample] = []
            while True:
                conversation, start = await self._next_pass(text, transcript, start)
                prompts = [replace(self._prompt, source=conversation)]
                call = replace(self._call, prompts=prompts, first_index=len(samples))
                with await self._service.submit(call) as generation:
                    if aborts:
                        raise RequestError(aborts[0].reason.message, aborts[0].reason.status or 409)
                    await generation.completion()
                    (delta,) = await generation.result()
                samples.append(delta.sample)
                text = "".join(piece.text for piece in delta.pieces if isinstance(piece, Text)).strip()
                if not text:  # An empty summary would silently erase the conversation.
                    raise RequestError("The model wrote no summary, so the conversation was not compacted.", 422)
                if start >= len(transcript):
                    # A model may write more about a short conversation than the conversation itself says.
                    is_shorter = await self._count_text(text, num_tokens) < num_tokens
                    return Summary(text if is_shorter else transcript, samples, generation)

    async def recent_user_messages(self, items: list[Item], size: InputSize) -> list[Item]:
        """Returns the last user messages, as many as fit in the space of a summary."""
        last = await self._service.workers.run(lambda: _last_user_messages(items, self._summary_tokens), size)
        room, recent = self._summary_tokens, []
        for item, text, num_images in last:
            room -= _MESSAGE_TOKENS + num_images * _IMAGE_TOKENS + await self._count_text(text, room)
            if room < 0:
                break
            recent.append(item)
        return recent[::-1]

    async def _next_pass(self, summary: str, transcript: str, start: int) -> tuple[Conversation, int]:
        """Returns a prompt with as much of the transcript from `start` as fits, and the position where it stops."""
        overhead = await self._count_prompt(self._conversation(summary, ""))
        room = self._context - self._output_tokens - overhead
        length = min(len(transcript) - start, room * _TYPICAL_CHARS_PER_TOKEN, _MAX_CHUNK_CHARS)
        while room >= self._summary_tokens and length > 0:
            conversation = self._conversation(summary, transcript[start : start + length])
            used = await self._count_prompt(conversation) - overhead
            if used <= room:
                return conversation, start + length
            length = int(length * room / used * 0.9)
        raise InvalidRequestError(f"A context of {self._context} tokens is too short to compact a conversation in.")

    def _conversation(self, summary: str, chunk: str) -> Conversation:
        earlier = f"Summary of the conversation's earlier part:\n{summary}\n\n" if summary else ""
        task = _TASK.format(words=self._summary_tokens // 2)
        message = {"role": "user", "content": f"{earlier}{chunk}\n\n---\n{task}"}
        return Conversation(messages=[message], think=self._think, template_kwargs=self._template_kwargs)

    async def _check_length(self, transcript: str) -> int:
        """Returns the transcript's length in tokens."""
        limit = _MAX_CONTEXTS * self._context
        if (num_tokens := await self._count_text(transcript, limit)) > limit:
            problem = f" has more than {limit} tokens. Compaction reads at most {_MAX_CONTEXTS} times the context."
            raise InvalidRequestError((Field("input"), problem))
        return num_tokens

    async def _count_prompt(self, conversation: Conversation) -> int:
        (ids,) = await self._service.tokenize([conversation], add_special_tokens=False)
        return len(ids)

    async def _count_text(self, text: str, limit: int) -> int:
        """Counts a text's tokens piece by piece, and stops once the count is past `limit`."""
        count, step = 0, min((limit + 1) * _TYPICAL_CHARS_PER_TOKEN, _MAX_CHUNK_CHARS)
        for start in range(0, len(text), step):
            (ids,) = await self._service.tokenize([text[start : start + step]], add_special_tokens=False)
            if (count := count + len(ids)) > limit:
                break
        return count


def kept_items(items: list[Item], recent: list[Item]) -> list[Item]:
    """Returns the items that `/v1/responses/compact` puts before the summary."""
    return [in_full_form(item) | {"id": new_item_id(item_type(item))} for item in (*lasting_items(items), *recent)]


def transcript(messages: list[Message]) -> str:
    """Writes a conversation as plain text. Reasoning is left out, and each image is only mentioned."""
    return "\n\n".join(entry for message in messages for entry in _entries(message)) or "(no messages)"


def _last_user_messages(items: list[Item], max_tokens: int) -> list[tuple[Item, str, int]]:
    """Returns the user messages that might fit, last first, each with its text and its number of images."""
    messages = (item for item in reversed(items) if item_type(item) == "message" and item["role"] == "user")
    found = []
    for item in islice(messages, max_tokens // _MESSAGE_TOKENS):
        content = ParsedItems([item]).messages[0]["content"]
        num_images = 0 if isinstance(content, str) else sum(part["type"] != "text" for part in content)
        found.append((item, _content_text(content), num_images))
    return found


def _entries(message: Message) -> Iterator[str]:
    if text := _content_text(message["content"]):
        yield f"{message['role']}: {text}"
    for call in message.get("tool_calls", ()):
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        yield f"assistant calls {name}: {arguments if isinstance(arguments, str) else encode(arguments).decode()}"


def _content_text(content: str | list[dict[str, Any]]) -> str:
    return content if isinstance(content, str) else "\n".join(part.get("text", "(an image)") for part in content)
