"""The model runner for embedding models."""

from typing import Final

import numpy as np

from headrace.backends.backend import Batch, CompiledEmbedder
from headrace.core.info import Limits
from headrace.core.step import FinishedStep, LaunchedStep, StepPlan, StepResult
from headrace.runner.model_runner import PageTables, long_rope_of, lora_slots_of
from headrace.runner.recurrent_inputs import recurrent_inputs


class EmbeddingRunner:
    """A `StepRunner` that samples no tokens.

    Every prefill chunk gets an embedding, and the scheduler keeps that of a prompt's last chunk.
    """

    max_in_flight: Final = 1

    def __init__(self, embedder: CompiledEmbedder, limits: Limits) -> None:
        self._embedder = embedder
        self._page_tables = PageTables(limits)
        self._recurrent_group = limits.recurrent_group

    def launch(self, plan: StepPlan) -> LaunchedStep:
        result = StepResult([[] for _ in plan.scheduled_reqs])
        for index, vector in enumerate(self._embedder.embed(self._batch(plan))):
            if np.isfinite(vector).all():
                result.embeddings[index] = vector.tobytes()
            else:
                result.errors[index] = "the embedding is not finite"
        return FinishedStep(result)

    def _batch(self, plan: StepPlan) -> Batch:
        tokens: list[int] = []
        types: list[int] = []
        bounds = [0]
        new_pages: list[int] = []
        for scheduled_req in plan.scheduled_reqs:
            self._page_tables.update(scheduled_req, new_pages)
            tokens += scheduled_req.tokens
            types += scheduled_req.token_types or [0] * len(scheduled_req.tokens)
            bounds.append(len(tokens))
        group = self._recurrent_group
        return Batch(
            tokens=np.array(tokens, np.int32),
            query_start_loc=np.array(bounds, np.int32),
            start_positions=np.array([scheduled_req.start for scheduled_req in plan.scheduled_reqs], np.int32),
            batch_slots=np.array([scheduled_req.batch_slot for scheduled_req in plan.scheduled_reqs], np.int32),
            page_tables=self._page_tables.array,
            logits_requests=[],
            new_pages=new_pages,
            token_types=np.array(types, np.int32),
            adapters=lora_slots_of(plan),
            group_inputs={} if group is None else {group: recurrent_inputs(plan.scheduled_reqs, group)},
            long_rope=long_rope_of(plan, bounds),
        )
