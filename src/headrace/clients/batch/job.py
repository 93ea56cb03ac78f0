"""Runs one batch: finds the lines that earlier runs left unanswered, and sends them."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Final

import msgspec

from headrace.clients.batch.attempt import CompletedLine
from headrace.clients.batch.errors import BatchError, LineError
from headrace.clients.batch.identity import identify
from headrace.clients.batch.index import LineIndex
from headrace.clients.batch.model_check import EarlierModels, ModelCheckingSender
from headrace.clients.batch.output import OutputFile, open_output
from headrace.clients.batch.report import LineCounts, ProgressReport
from headrace.clients.batch.request import BatchRequest, read_request, why_not_jsonl
from headrace.clients.batch.request_pool import RequestPool
from headrace.clients.batch.result import BatchResult, Error, result_id
from headrace.clients.batch.source import InputFile, open_source
from headrace.clients.connection import ModelConnection, ServerError, connect
from headrace.clients.remote import Remote
from headrace.config.field_types import Positive
from headrace.config.model_args import ModelArgs

_MAX_CONCURRENCY: Final = 4096


class _Capacity(msgspec.Struct):
    max_running_requests: Positive | None = None
    dp_size: Positive = 1


def run_batch(
    target: Remote | ModelArgs,
    input_path: Path,
    output_path: Path,
    concurrency: int | None,
    retry_timeout: float,
    mix_models: bool,
) -> LineCounts:
    """Runs the batch, and returns its line counts. Raises `BatchError` unless every line has a result."""
    try:
        with open_source(input_path) as source:
            # A file in the wrong format stops the run here, instead of getting an error result for every line. Once the
            # user had converted the file, such results would no longer match its lines, and the next run would refuse
            # to resume.
            if cause := why_not_jsonl(source.lines()):
                raise BatchError(f"{input_path} must have one JSON object on each line, and no line is one. {cause}.")
            with open_output(output_path, source) as output, closing(LineIndex()) as index:
                return _BatchJob(source, output, index, mix_models).run(target, concurrency, retry_timeout)
    except sqlite3.OperationalError as error:
        raise BatchError(f"Cannot keep the index of lines in the temporary folder: {error}.") from None


class _BatchJob:
    """One run over an input file and its output file.

    The constructor indexes the input, and checks each result already in the output against it. `run` then checks that
    the server has the same model as before, and sends the unanswered lines through a `RequestPool`.
    """

    def __init__(self, source: InputFile, output: OutputFile, index: LineIndex, mix_models: bool) -> None:
        self._source = source
        self._output = output
        self._index = index
        self._mix_models = mix_models
        self._earlier = EarlierModels()
        self._counts = LineCounts(index.add(source.lines()))
        self._load_earlier_results()
        self._report = ProgressReport(self._counts)

    def run(self, target: Remote | ModelArgs, concurrency: int | None, retry_timeout: float) -> LineCounts:
        counts, report = self._counts, self._report
        if counts.finished:
            report.say(f"{self._output.path} already has results for {counts.finished:,} of {counts.lines:,} lines.")
        if counts.left:
            self._send_pending(target, concurrency, retry_timeout)
        else:
            self._output.repair_tail()
            report.summarize()
        if self._source.was_touched():
            raise self._input_changed_error()
        if counts.left:
            raise BatchError(f"The server gave no answer to {counts.left:,} of the lines.")
        return counts

    def _load_earlier_results(self) -> None:
        for output_line, result in self._output.earlier_results():
            assert result.origin
            number, digest = result.origin
            entry = self._index.find(number)
            if entry is None or entry.digest != digest:
                other = f"another input, or line {number} of {self._source.path} has changed since"
                raise self._output.mismatch(f"its line {output_line} answers {other}", output_line)
            if entry.answered:
                raise self._output.mismatch(
                    f"its line {output_line} is a second result for line {number} of the input", output_line
                )
            self._index.mark_answered(number)
            if result.custom_id:
                self._index.claim(result.custom_id, number)
            self._counts.count(result)
            self._earlier.record(result, output_line, number)

    def _send_pending(self, target: Remote | ModelArgs, concurrency: int | None, retry_timeout: float) -> None:
        with connect(target) as (connection, runner):
            identity = runner.run(identify(connection))
            if not self._mix_models and (cause := next(self._earlier.conflicts(identity, self._source.lines()), None)):
                raise BatchError(f"{self._output.mismatch(cause)} To go on anyway, add --mix-models.")
            self._output.repair_tail()
            concurrency = concurrency or runner.run(_default_concurrency(connection))
            sender = ModelCheckingSender(connection, identity, self._mix_models)
            request_pool = RequestPool(sender.send, self._save, self._report, concurrency, retry_timeout)
            try:
                with self._report.progress():
                    runner.run(request_pool.run(self._pending_lines()))
            finally:
                self._report.summarize()
                self._output.sync()

    def _pending_lines(self) -> Iterator[BatchRequest | CompletedLine]:
        for line in self._source.lines():
            entry = self._index.find(line.number)
            if entry is None or entry.digest != line.digest:
                raise self._input_changed_error()
            if entry.answered:
                continue
            try:
                yield read_request(line, self._index.claim)
            except LineError as error:
                message = f"Line {line.number}: {error}."
                line_result_id = result_id(line.number, line.digest)
                yield CompletedLine(
                    BatchResult(line_result_id, error.custom_id, None, Error(error.code, message)),
                    error_message=message,
                )

    def _save(self, answered: CompletedLine) -> None:
        self._output.add(answered.result)
        self._report.add(answered)

    def _input_changed_error(self) -> BatchError:
        return BatchError(f"{self._source.path} changed during the run. Run again to check the results against it.")


async def _default_concurrency(connection: ModelConnection) -> int:
    """Returns twice the server's running-request limit, so that a request is queued whenever one finishes."""
    try:
        capacity = await connection.get("/server_info", _Capacity)
    except ServerError:  # only Headrace and SGLang have this route
        capacity = _Capacity()
    return min(2 * (capacity.max_running_requests or 32) * capacity.dp_size, _MAX_CONCURRENCY)
