"""Which plugins a scheduler gets, and in what order."""

from collections.abc import Iterator

from headrace.features.speculative.draft_slots import DraftSlotAllocator
from headrace.scheduler.answer_window import AnswerStarts
from headrace.scheduler.chunk_rules import WholePrompts
from headrace.scheduler.kv_versions import KvVersions
from headrace.scheduler.plugin import Plugin
from headrace.scheduler.scheduler import Scheduler


def plug_in(scheduler: Scheduler, *features: Plugin | None) -> None:
    """Installs the plugins. Those from the scheduler's config go first: they take no request, and must see all."""
    scheduler.plugins += [*_configured(scheduler), *filter(None, features)]


def _configured(scheduler: Scheduler) -> Iterator[Plugin]:
    config = scheduler.config
    if config.whole_prompts:
        yield WholePrompts()
    if config.limits.answer_window:
        yield AnswerStarts(scheduler.lists)
    if config.prefill_spans:
        yield KvVersions()
    if config.max_draft_tokens:
        yield DraftSlotAllocator(scheduler)
