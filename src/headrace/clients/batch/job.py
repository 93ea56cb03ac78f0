"""One run of a batch: find what earlier runs left to do, and do it."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Final

import msgspec

from headrace.clients.batch.attempt import Answered
from headrace.clients.batch.errors import BatchError, LineError
from headrace.clients.batch.guard import EarlierModels, GuardedSender
from headrace.clients.batch.identity import identify
from headrace.clients.batch.index import Index
from headrace.clients.batch.output import Output, open_output
from headrace.clients.batch.pump import Pump
from headrace.clients.batch.report import Report, Tally
from headrace.clients.batch.request import Request, read_request, why_not_jsonl
from headrace.clients.batch.result import Error, Result, result_id
from headrace.clients.batch.source import InputFile, open_source
from headrace.clients.connection import Connection, ServerError, connect
from headrace.clients.remote import Remote
from headrace.config.server_args import Positive, ServerArgs

_MOST_CONCURRENCY: Final = 4096


class _Capacity(msgspec.Struct):
    max_running_requests: Positive | None = None
    dp_size: Positive = 1


def run_batch(
    target: Remote | ServerArgs,
    input_path: Path,
    output_path: Path,
    concurrency: int | None,
    patience: float,
    mix_models: bool,
) -> Tally:
    """Returns only if every line has its result."""
    try:
        with open_source(input_path) as source:
            # Results for such a file would only stand in the way once it is converted.
            if cause := why_not_jsonl(source.lines()):
                raise BatchError(f"{input_path} must have one JSON object on each line, and no line is one. {cause}.")
            with open_output(output_path, source) as output, closing(Index()) as index:
                return _Job(source, output, index, mix_models).run(target, concurrency, patience)
    except sqlite3.OperationalError as error:
        raise BatchError(f"Cannot keep the index of lines in the temporary folder: {error}.") from None


class _Job:
    def __init__(self, source: InputFile, output: Output, index: Index, mix_models: bool) -> None:
        self._source = source
        self._output = output
        self._index = index
        self._mix_models = mix_models
        self._earlier = EarlierModels()
        self._tally = Tally(index.add(source.lines()))
        self._take_earlier_results()
        self._report = Report(self._tally)

    def run(self, target: Remote | ServerArgs, concurrency: int | None, patience: float) -> Tally:
        tally, report = self._tally, self._report
        if tally.finished:
            report.say(f"{self._output.path} already has results for {tally.finished:,} of {tally.lines:,} lines.")
        if tally.left:
            self._answer(target, concurrency, patience)
        else:
            self._output.mend()
            report.summarise()
        if self._source.was_touched():
            raise self._changed()
        if tally.left:
            raise BatchError(f"The server gave no answer to {tally.left:,} of the lines.")
        return tally

    def _take_earlier_results(self) -> None:
        for place, result in self._output.earlier_results():
            assert result.origin
            number, digest = result.origin
            entry = self._index.find(number)
            if entry is None or entry.digest != digest:
                other = f"another input, or line {number} of {self._source.path} has changed since"
                raise self._output.mismatch(f"its line {place} answers {other}", place)
            if entry.answered:
                raise self._output.mismatch(
                    f"its line {place} is a second result for line {number} of the input", place
                )
            self._index.mark_answered(number)
            if result.custom_id:
                self._index.claim(result.custom_id, number)
            self._tally.count(result)
            self._earlier.note(result, place, number)

    def _answer(self, target: Remote | ServerArgs, concurrency: int | None, patience: float) -> None:
        with connect(target) as (connection, runner):
            identity = runner.run(identify(connection))
            if not self._mix_models and (cause := next(self._earlier.conflicts(identity, self._source.lines()), None)):
                raise BatchError(f"{self._output.mismatch(cause)} To go on anyway, add --mix-models.")
            self._output.mend()
            concurrency = concurrency or runner.run(_enough_for(connection))
            sender = GuardedSender(connection, identity, self._mix_models)
            pump = Pump(sender.send, self._keep, self._report, concurrency, patience)
            try:
                with self._report.progress():
                    runner.run(pump.run(self._work()))
            finally:
                self._report.summarise()
                self._output.sync()

    def _work(self) -> Iterator[Request | Answered]:
        for line in self._source.lines():
            entry = self._index.find(line.number)
            if entry is None or entry.digest != line.digest:
                raise self._changed()
            if entry.answered:
                continue
            try:
                yield read_request(line, self._index.claim)
            except LineError as error:
                message = f"Line {line.number}: {error}."
                name = result_id(line.number, line.digest)
                yield Answered(Result(name, error.custom_id, None, Error(error.code, message)), complaint=message)

    def _keep(self, answered: Answered) -> None:
        self._output.add(answered.result)
        self._report.add(answered)

    def _changed(self) -> BatchError:
        return BatchError(f"{self._source.path} changed during the run. Run again to check the results against it.")


async def _enough_for(connection: Connection) -> int:
    """Twice what the engines run at once, so that a request is waiting whenever one ends."""
    try:
        capacity = await connection.get("/server_info", _Capacity)
    except ServerError:  # only Headrace and SGLang tell
        capacity = _Capacity()
    return min(2 * (capacity.max_running_requests or 32) * capacity.dp_size, _MOST_CONCURRENCY)
