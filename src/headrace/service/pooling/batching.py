"""The request fields that embeddings and scores share, and the splitting of their batches into calls."""

from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import ClassVar, Final, Self
from uuid import uuid4

from msgspec.structs import replace

from headrace.config.field_types import Int64
from headrace.core.errors import RequestError
from headrace.core.messages import AbortReq
from headrace.service.outputs.generation import Generation
from headrace.service.protocol.call import AdapterSelector, Call, Key, ModelName, PerPrompt, Placement, Prompt
from headrace.service.protocol.foreign_fields import INPUTS, POOLING
from headrace.service.protocol.parsing import one_each
from headrace.service.resources.workers import InputSize
from headrace.service.service import Service

PART_PROMPTS: Final = 2048
PART_SIZE: Final = 1 << 19  # characters or token ids

_PER_PROMPT_FIELDS: Final = ("rid", "lora_path", "bootstrap_host", "bootstrap_port", "bootstrap_room")


class BatchFields(Placement, kw_only=True):
    """The scheduling, adapter and prefix cache fields of every pooling request."""

    foreign: ClassVar = INPUTS | POOLING

    model: ModelName = ""
    rid: str | list[str] | None = None
    priority: Int64 | None = None
    lora_path: PerPrompt = None
    cache_salt: Key = ""

    def call(self, prompts: list[Prompt], batch: bool, embed: bool, first_index: int) -> Call:
        return Call(
            prompts=prompts,
            batch=batch,
            first_index=first_index,
            rid=self.rid,
            priority=self.priority,
            adapter=self._adapter(),
            placement=self,
            embed=embed,
        )

    def narrowed(self, part: range, count: int) -> Self:
        """Returns a copy with the per-prompt fields cut down to `part` of the `count` prompts."""
        fields = {name: getattr(self, name) for name in _PER_PROMPT_FIELDS}
        for name, value in fields.items():
            if value and isinstance(value, list):
                fields[name] = one_each(name, value, count)[part.start : part.stop]
        if isinstance(self.bootstrap_room, int):
            fields["bootstrap_room"] += part.start
        return replace(self, **fields)

    def _adapter(self) -> AdapterSelector:
        return AdapterSelector(model=self.model, lora_path=self.lora_path)


async def run_in_parts(
    service: Service,
    routing: BatchFields,
    sizes: list[int],
    prompt_at: Callable[[int], Prompt],
    batch: bool,
    embed: bool,
) -> AsyncIterator[Generation]:
    """Runs a batch as consecutive parts, and yields each part's generation once it has finished.

    A query is repeated in every prompt, so the tokens of a whole batch could take far more memory than its request.
    """
    parts = await service.workers.run(lambda: _split(sizes), InputSize(items=len(sizes)), parses=True)
    if routing.rid in (None, ""):
        routing = replace(routing, rid=uuid4().hex)

    def make_call(part: range) -> Call:
        prompts = [replace(prompt_at(index), cache_salt=routing.cache_salt) for index in part]
        return (routing.narrowed(part, len(sizes)) if parts[1:] else routing).call(prompts, batch, embed, part.start)

    with _aborts_of(service, routing.rid if parts[1:] else None) as aborts:
        for part in parts:
            size = InputSize(items=len(part), values=sum(sizes[part.start : part.stop]))
            with await service.submit(await service.workers.run(partial(make_call, part), size)) as generation:
                if aborts:
                    raise RequestError(aborts[0].reason.message, aborts[0].reason.status or 409)
                await generation.completion()
            yield generation


@contextmanager
def _aborts_of(service: Service, rid: str | list[str] | None) -> Iterator[list[AbortReq]]:
    """Collects the aborts that match `rid`. Between two parts, the call is not in the registry."""
    aborts: list[AbortReq] = []
    names = [rid] if isinstance(rid, str) else rid or []

    def watch(abort: AbortReq) -> None:
        if not aborts and any(abort.matches(name, ()) for name in names):
            aborts.append(abort)

    with service.call_in_parts(watch):
        yield aborts


def _split(sizes: Iterable[int]) -> list[range]:
    """Splits a batch into parts. An empty batch gives one empty part, which the service refuses."""
    parts, size = [range(0)], 0
    for index, more in enumerate(sizes):
        if parts[-1] and (len(parts[-1]) == PART_PROMPTS or size + more > PART_SIZE):
            parts.append(range(index, index))
            size = 0
        parts[-1] = range(parts[-1].start, index + 1)
        size += more
    return parts
