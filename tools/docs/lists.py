"""The lists that a page can include between `<!-- generated: NAME -->` and `<!-- end generated -->`."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Final

from headrace.config.compatibility import EXCLUSIONS
from headrace.config.flags import choices, flags
from headrace.core.cache_group import CacheKind
from headrace.core.list_kind import ListKind
from headrace.core.snapshot import ListStats, PoolStats, Snapshot, Totals
from headrace.models.registry import FAMILIES
from headrace.service.reports.metrics import render_metrics
from headrace.service.telemetry.stats import RequestStats

# What the manual calls each class of the registry. Classes with the same title share a row.
FAMILY_TITLES: Final = {
    "Llama": "Llama 2 and 3, SmolLM2",
    "Qwen2": "Qwen2, Qwen2.5",
    "Qwen3": "Qwen3",
    "Qwen3Classifier": "Qwen3",
    "Qwen3Moe": "Qwen3-MoE",
    "Qwen3Next": "Qwen3-Next",
    "Qwen35": "Qwen3.5, Qwen3.6",
    "Qwen35Moe": "Qwen3.5, Qwen3.6",
    "Qwen35Vl": "Qwen3.5, Qwen3.6",
    "Qwen35VlMoe": "Qwen3.5, Qwen3.6",
    "Mistral": "Mistral, Ministral",
    "Ministral3": "Ministral 3, Mistral Small 3.1 and 3.2",
    "Mistral3": "Ministral 3, Mistral Small 3.1 and 3.2",
    "SmolLm3": "SmolLM3",
    "Olmo2": "OLMo 2",
    "Granite": "Granite, dense and MoE",
    "GraniteMoe": "Granite, dense and MoE",
    "Glm": "GLM-4",
    "ChatGlm": "GLM-4",
    "Glm4": "GLM-4",
    "Glm4Moe": "GLM-4.5 to 4.7",
    "Mixtral": "Mixtral",
    "Gemma2": "Gemma 2",
    "Gemma3": "Gemma 3",
    "Gemma3Multimodal": "Gemma 3",
    "Gemma4": "Gemma 4",
    "Gemma4Multimodal": "Gemma 4",
    "Gemma4Unified": "Gemma 4",
    "Gemma4UnifiedMultimodal": "Gemma 4",
    "Phi3": "Phi-3, Phi-3.5, Phi-4",
    "GptOss": "gpt-oss",
    "DeepseekV3": "DeepSeek-V3 and R1",
    "DeepseekV32": "DeepSeek-V3.2",
    "GraniteHybrid": "Granite 4",
    "NemotronH": "Nemotron-H, Nemotron 3",
    "Lfm2": "LFM2, LFM2.5",
    "Lfm2Moe": "LFM2, LFM2.5",
    "Sdar": "SDAR",
    "SdarMoe": "SDAR",
    "Llada2": "LLaDA2",
    "Idefics3": "SmolVLM, Idefics3",
    "SmolVlm": "SmolVLM, Idefics3",
    "Qwen2Vl": "Qwen2-VL, Qwen2.5-VL",
    "Qwen25Vl": "Qwen2-VL, Qwen2.5-VL",
    "Qwen3Vl": "Qwen3-VL, dense and MoE",
    "Qwen3VlMoe": "Qwen3-VL, dense and MoE",
    "UnlimitedOcr": "Unlimited-OCR, version 1 only",
    "Bert": "BERT",
    "BertClassifier": "BERT",
    "Roberta": "RoBERTa",
    "RobertaClassifier": "RoBERTa",
    "XlmRoberta": "XLM-RoBERTa",
    "XlmRobertaClassifier": "XLM-RoBERTa",
    "Mpnet": "MPNet",
    "ModernBert": "ModernBERT",
    "ModernBertClassifier": "ModernBERT",
    "NomicBert": "NomicBERT",
}

# The names of SGLang 1.0.1's metrics, without their `sglang:` prefix.
_SGLANG_METRICS: Final = Path(__file__).with_name("sglang_metrics.txt")
_MIN_NAMES_PER_WILDCARD: Final = 3


def _families() -> str:
    rows: dict[str, list[str]] = {}
    for architecture, family in FAMILIES.items():
        if family.__name__ not in FAMILY_TITLES:
            raise ValueError(f"add {family.__name__} to FAMILY_TITLES in {__file__}")
        rows.setdefault(FAMILY_TITLES[family.__name__], []).append(architecture)
    header = "Family", "Architecture in `config.json`"
    return _table(header, ((title, _code_spans(architectures)) for title, architectures in rows.items()))


def _parsers(flag_name: str) -> str:
    return _code_spans(sorted(set(choices(flags()[flag_name])) - {"auto", "none"}))


def _exclusions() -> str:
    rows = ((first.value, second.value, reason) for first, second, reason in EXCLUSIONS)
    table = _table(("Feature", "Cannot be combined with", "Reason"), rows)
    return re.sub(r"--[a-z][\w-]*( (STANDALONE|int8|cpu))?", r"`\g<0>`", table)


def _absent_metrics() -> str:
    """Lists SGLang's metrics that Headrace lacks. `word_*` stands for several, if no exported name begins so."""
    exported = _exported_metrics()
    absent = set(_SGLANG_METRICS.read_text(encoding="utf-8").split()) - exported
    counts = Counter(map(_wildcard, absent))
    wildcards = {wildcard for wildcard, count in counts.items() if count >= _MIN_NAMES_PER_WILDCARD}
    wildcards -= set(map(_wildcard, exported))
    return _code_spans(sorted({_wildcard(name) if _wildcard(name) in wildcards else name for name in absent}))


def _wildcard(metric: str) -> str:
    return f"{metric.partition('_')[0]}_*"


def _exported_metrics() -> set[str]:
    """Returns the names in `/metrics` for an engine that has every kind of KV pool."""
    snapshot = Snapshot(
        lists=dict.fromkeys(ListKind, ListStats()),
        pools=tuple(PoolStats(capacity=1, free=1, evictable=0, used=0, kind=kind) for kind in CacheKind),
        totals=Totals(),
        max_running_requests=1,
        weight_version="",
        paused=False,
        retracted_requests=0,
        tokens_per_second=0,
        recent_cache_hit_rate=0,
        step_started_at=None,
    )
    page = render_metrics({}, [snapshot], RequestStats(()), ()).decode()
    return set(re.findall(r"^# TYPE sglang:(\w+)", page, re.MULTILINE))


def _code_spans(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _table(header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    first, *others = (f"| {' | '.join(cells)} |" for cells in (header, *rows))
    return "\n".join([first, "|---" * len(header) + "|", *others])


LISTS: Final[dict[str, Callable[[], str]]] = {
    "absent-metrics": _absent_metrics,
    "exclusions": _exclusions,
    "families": _families,
    "reasoning-parsers": lambda: _parsers("reasoning_parser"),
    "tool-parsers": lambda: _parsers("tool_call_parser"),
}
