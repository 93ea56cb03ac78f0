"""Which plugins a scheduler gets, and the order in which those of one role are called."""

from collections.abc import Iterator
from typing import Final

from headrace.features.diffusion.strategy import Diffusion
from headrace.features.disaggregation.decode import DecodeConnector
from headrace.features.disaggregation.prefill import PrefillConnector
from headrace.features.documents.parking import Parking
from headrace.features.hicache.connector import HiCache
from headrace.features.hisparse.connector import HiSparse
from headrace.features.speculative.draft_slots import SpeculativeDecoding
from headrace.scheduler.answer_window import AnswerStarts
from headrace.scheduler.chunk_rules import EncoderScheduling, WholeImages, WholePrompts
from headrace.scheduler.kv_versions import KvVersions
from headrace.scheduler.long_rope import LongRopeSwitch
from headrace.scheduler.mask_jobs import MaskJobs
from headrace.scheduler.plugin import Plugin
from headrace.scheduler.recurrent_steps import RecurrentSteps
from headrace.scheduler.scheduler import Scheduler

# A comment says why the plugin below it must come after others. The position of any other plugin does not matter.
ORDER: Final[tuple[type[Plugin], ...]] = (
    WholePrompts,
    AnswerStarts,
    RecurrentSteps,
    KvVersions,
    SpeculativeDecoding,
    HiSparse,
    Diffusion,
    # After any other plugin that shortens a prefill chunk, whose new end could fall inside an image.
    WholeImages,
    # After the plugins that shorten a prefill chunk, so that a request waits only for the images in the shortened
    # chunk.
    EncoderScheduling,
    PrefillConnector,
    DecodeConnector,
    # After `DecodeConnector`, which replaces a new request's prefix cache namespace. For a long sequence,
    # `LongRopeSwitch` then derives another namespace from that replacement.
    LongRopeSwitch,
    # After `DecodeConnector`, because a request whose KV comes from a prefill worker must not be restored as well.
    # After `RecurrentSteps`, which chooses the checkpoints that HiCache then saves.
    HiCache,
    # After the plugins that shorten a prefill chunk. `MaskJobs` delays only a prompt's last chunk, so it needs the
    # chunk's final size.
    MaskJobs,
    # After `MaskJobs`, whose `before_plan` may end a request of a chain. `Parking` then sees that before the same plan.
    Parking,
)


def install_plugins(scheduler: Scheduler, *features: Plugin | None) -> None:
    """Installs `features`, given in any order, and the plugins that the scheduler's config calls for."""
    plugins = [*_configured(scheduler), *filter(None, features)]
    scheduler.plugins.install(sorted(plugins, key=lambda plugin: ORDER.index(type(plugin))))


def _configured(scheduler: Scheduler) -> Iterator[Plugin]:
    config = scheduler.config
    if config.whole_prompts:
        yield WholePrompts()
    if config.limits.has_answer_window:
        yield AnswerStarts(scheduler.lists)
    if scheduler.kv_cache.recurrent:
        yield RecurrentSteps(scheduler)
    if config.prefill_spans:
        yield KvVersions()
    if config.max_draft_tokens:
        yield SpeculativeDecoding(scheduler)
