"""The request fields that embeddings, reranking and scores share."""

from typing import ClassVar, Final, Self

from msgspec.structs import replace

from headrace.config.field_types import Int64
from headrace.service.protocol.call import AdapterSelector, Call, Key, ModelName, PerPrompt, Prompt, RoutingFields
from headrace.service.protocol.parsing import one_each
from headrace.service.protocol.unimplemented_fields import INPUTS, POOLING

_PER_PROMPT_FIELDS: Final = ("rid", "lora_path", "bootstrap_host", "bootstrap_port", "bootstrap_room")


class BatchFields(RoutingFields, kw_only=True):
    """The scheduling, adapter and prefix cache fields of every pooling request."""

    unimplemented_fields: ClassVar = INPUTS | POOLING

    model: ModelName = ""
    rid: str | list[str] | None = None
    priority: Int64 | None = None
    lora_path: PerPrompt = None
    cache_salt: Key = ""

    def to_call(self, prompts: list[Prompt], *, batch: bool, embed: bool, first_index: int) -> Call:
        return Call(
            prompts=prompts,
            batch=batch,
            first_index=first_index,
            rid=self.rid,
            priority=self.priority,
            adapter=self._adapter(),
            routing=self,
            embed=embed,
        )

    def for_part(self, part: range, count: int) -> Self:
        """Returns a copy with the per-prompt fields cut down to `part` of the `count` prompts."""
        fields = {name: getattr(self, name) for name in _PER_PROMPT_FIELDS}
        for name, value in fields.items():
            if value and isinstance(value, list):
                fields[name] = one_each(name, value, count)[part.start : part.stop]
        if isinstance(self.bootstrap_room, int):
            # The prompts of a batch get consecutive bootstrap rooms, so this part starts after the rooms of the earlier
            # parts.
            fields["bootstrap_room"] += part.start
        return replace(self, **fields)

    def _adapter(self) -> AdapterSelector:
        return AdapterSelector(model=self.model, lora_path=self.lora_path)
