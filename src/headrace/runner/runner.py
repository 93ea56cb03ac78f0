"""Flattens each plan into a batch, and sorts the readings back into its segments."""

from collections.abc import Sequence
from typing import Final

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from headrace.backends.backend import NO_TOKEN, Answers, Batch, PendingReadings, Program, Readout
from headrace.core.info import Limits
from headrace.core.kv_store import KvStore
from headrace.core.sampling import LogprobOptions
from headrace.core.step import Finished, Guess, LaunchedStep, Segment, StepPlan, StepResult, pages_for
from headrace.runner.images import Images

_NO_TOKEN_ERROR: Final = "no token could be chosen: the logits are not finite, or the request rules out every token"


class PageTables:
    """The backend's copy of every row's pages. A step writes only what is new."""

    def __init__(self, limits: Limits) -> None:
        groups, rows = 2 if limits.window or limits.max_device_tokens else 1, limits.max_running_requests
        self.array = np.zeros((groups, rows, pages_for(limits.max_request_tokens)), np.int32)
        self._written: dict[tuple[int, int], tuple[int, int]] = {}  # (group, row) -> (lease, pages)

    def update(self, segment: Segment, new_pages: list[int]) -> None:
        for group, pages in enumerate(segment.page_tables):
            lease, known = self._written.get((group, segment.row), (segment.lease, 0))
            # Pages past the computed tokens may have been lent for guesses, and since exchanged.
            known = min(known, pages_for(segment.start)) if lease == segment.lease else 0
            if known < len(pages):
                self.array[group, segment.row, known : len(pages)] = pages[known:]
                self._written[group, segment.row] = (segment.lease, len(pages))
                _, rows, width = self.array.shape
                first = (group * rows + segment.row) * width
                new_pages += range(first + known, first + len(pages))


def adapters_of(plan: StepPlan) -> NDArray[np.int32] | None:
    slots = [segment.adapter for segment in plan.segments]
    return np.array(slots, np.int32) if any(slots) else None


def long_rope_of(plan: StepPlan, bounds: list[int]) -> NDArray[np.int32] | None:
    flags = [segment.long_rope for segment in plan.segments]
    return np.repeat(np.array(flags, np.int32), np.diff(bounds)) if any(flags) else None


class _Step(Struct):
    pending: PendingReadings
    segments: int
    draws: dict[int, int]  # segment -> its readout
    scorings: dict[int, range]  # segment -> its readouts
    guesses: dict[int, Sequence[Guess]]  # by segment; their readouts follow its draw's
    fillings: dict[int, range]  # segment -> its readouts

    def result(self) -> StepResult:
        readings = self.pending.wait()
        result = StepResult([[] for _ in range(self.segments)], misses=readings.misses)
        for segment, readouts in self.scorings.items():
            if NO_TOKEN in readings.tokens[readouts.start : readouts.stop]:
                result.errors[segment] = _NO_TOKEN_ERROR
            else:
                result.prompt_logprobs[segment] = [readings.logprobs[readout] for readout in readouts]
        for segment, readout in self.draws.items():
            token = readings.tokens[readout]
            if token == NO_TOKEN or segment in result.errors:
                result.errors[segment] = _NO_TOKEN_ERROR
                continue
            result.tokens[segment].append(token)
            if readout in readings.logprobs:
                result.logprobs[segment] = [readings.logprobs[readout]]
        for segment, guesses in self.guesses.items():
            drawn = result.tokens[segment]
            for readout, guess in enumerate(guesses, self.draws[segment] + 1):
                # A draw that fails after a right guess fails again in the next step, as it would with no guess.
                if drawn[-1:] != [guess.token] or readings.tokens[readout] == NO_TOKEN:
                    break
                drawn.append(readings.tokens[readout])
                if readout in readings.logprobs:
                    result.logprobs[segment].append(readings.logprobs[readout])
        for segment, readouts in self.fillings.items():
            if NO_TOKEN in (drawn := readings.tokens[readouts.start : readouts.stop]):
                result.errors[segment] = _NO_TOKEN_ERROR
            else:
                result.tokens[segment] = drawn
                result.logprobs[segment] = [readings.logprobs[each] for each in readouts if each in readings.logprobs]
        return result


class ModelRunner:
    """A `StepRunner` over one compiled model."""

    def __init__(self, program: Program, limits: Limits, max_in_flight: int = 1, images: Images | None = None) -> None:
        self.max_in_flight: Final = max_in_flight
        self.images: Final = images
        self._program = program
        self._page_tables = PageTables(limits)
        self._answer_window = limits.answer_window

    @property
    def pools(self) -> list[KvStore]:
        program = self._program
        return [pool for pool in (program.kv, program.window_kv, program.device_kv) if pool is not None]

    def launch(self, plan: StepPlan) -> LaunchedStep:
        if self.images is None:
            return self._launch(plan, plan.segments)
        # The segments come first, because encoding may evict their rows.
        step = (
            self._launch(plan, list(map(self.images.plain, plan.segments)))
            if plan.segments
            else Finished(StepResult([]))
        )
        self.images.pictures.work(plan.encode)
        return step

    def _launch(self, plan: StepPlan, segments: list[Segment]) -> LaunchedStep:
        tokens: list[int] = []
        bounds = [0]
        readouts: list[Readout] = []
        new_pages: list[int] = []
        draws, scorings, guesses, fillings = {}, {}, {}, {}
        for index, segment in enumerate(segments):
            self._page_tables.update(segment, new_pages)
            if (scoring := segment.scoring) is not None:
                options, first = segment.logprobs or LogprobOptions(), len(tokens) + scoring.first
                scorings[index] = range(len(readouts), len(readouts) + len(scoring.targets))
                readouts += [Readout(at, target, options) for at, target in enumerate(scoring.targets, first)]
            tokens += segment.tokens
            if segment.sampler is not None:
                draws[index] = len(readouts)
                readouts.append(Readout(len(tokens) - 1, segment.sampler, segment.logprobs, segment.edits))
                for guess in segment.guesses:
                    guesses[index] = segment.guesses
                    readouts.append(Readout(len(tokens), segment.sampler, segment.logprobs, guess.edits))
                    tokens.append(guess.token)
            elif (filling := segment.filling) is not None:
                fillings[index] = range(len(readouts), len(readouts) + len(filling.blanks))
                for blank in filling.blanks:
                    readouts.append(Readout(bounds[-1] + blank.index, filling.sampler, segment.logprobs, blank.edits))
            bounds.append(len(tokens))
        batch = Batch(
            tokens=np.array(tokens, np.int32),
            bounds=np.array(bounds, np.int32),
            starts=np.array([segment.start for segment in plan.segments], np.int32),
            rows=np.array([segment.row for segment in plan.segments], np.int32),
            page_tables=self._page_tables.array,
            readouts=readouts,
            new_pages=new_pages,
            adapters=adapters_of(plan),
            buffered=plan.buffered,
            long_rope=long_rope_of(plan, bounds),
        )
        if self._answer_window:
            starts = np.array([segment.answer_start for segment in segments], np.int32)
            batch.answers = Answers(self._answer_window, starts)
        if self.images:
            self.images.fill(batch, segments)
        return _Step(self._program.launch(batch), len(plan.segments), draws, scorings, guesses, fillings)
