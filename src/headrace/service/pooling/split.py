"""Splits a large embedding, reranking or scoring batch into parts, and submits each part as a call of its own."""

from collections.abc import AsyncIterator, Callable, Iterable
from functools import partial
from typing import Final
from uuid import uuid4

from msgspec.structs import replace

from headrace.core.errors import RequestError
from headrace.service.outputs.generation import Generation
from headrace.service.pooling.fields import BatchFields
from headrace.service.protocol.call import Call, Prompt
from headrace.service.resources.workers import InputSize
from headrace.service.service import Service

MAX_PART_PROMPTS: Final = 2048
MAX_PART_SIZE: Final = 1 << 19  # characters or token ids


async def run_in_parts(
    service: Service,
    fields: BatchFields,
    sizes: list[int],
    prompt_at: Callable[[int], Prompt],
    batch: bool,
    embed: bool,
) -> AsyncIterator[Generation]:
    """Runs a batch as consecutive parts, and yields each part's generation once it has finished.

    Rerank and score copy the query into each prompt, so tokenizing a whole batch at once could take far more memory
    than its request did. `sizes` has each prompt's length, and `prompt_at` builds a prompt when its part is due.
    """
    parts = await service.workers.run(lambda: _split(sizes), InputSize(items=len(sizes)), ahead_of_tokenizing=True)
    if fields.rid in (None, ""):
        fields = replace(fields, rid=uuid4().hex)

    def make_call(part: range) -> Call:
        prompts = [replace(prompt_at(index), cache_salt=fields.cache_salt) for index in part]
        part_fields = fields.for_part(part, len(sizes)) if len(parts) > 1 else fields
        return part_fields.to_call(prompts, batch=batch, embed=embed, first_index=part.start)

    with service.call_in_parts(fields.rid if len(parts) > 1 else None) as aborts:
        for part in parts:
            size = InputSize(items=len(part), cheap_values=sum(sizes[part.start : part.stop]))
            with await service.submit(await service.workers.run(partial(make_call, part), size)) as generation:
                if aborts:
                    raise RequestError(aborts[0].reason.message, aborts[0].reason.status or 409)
                await generation.completion()
            yield generation


def _split(sizes: Iterable[int]) -> list[range]:
    """Splits a batch into parts. An empty batch gives one empty part, which the service refuses."""
    parts, size = [range(0)], 0
    for index, prompt_size in enumerate(sizes):
        if parts[-1] and (len(parts[-1]) == MAX_PART_PROMPTS or size + prompt_size > MAX_PART_SIZE):
            parts.append(range(index, index))
            size = 0
        parts[-1] = range(parts[-1].start, index + 1)
        size += prompt_size
    return parts
