"""Offline batches, as a stage of a Ray Data pipeline."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from typing import Any, Final

import pyarrow as pa
from ray.data import ActorPoolStrategy, Dataset

from headrace.api.python.engine import Engine
from headrace.config.flags import parse_launch_args
from headrace.core.errors import InvalidRequestError, RequestError
from headrace.ray.placement import resources

# The schema is explicit, because Arrow would infer other types for a batch that has only errors.
_RESULT: Final = pa.schema(
    {"text": pa.string(), "output_ids": pa.list_(pa.int32()), "finish_reason": pa.string(), "error": pa.string()}
)


def generate(
    dataset: Dataset,
    flags: Mapping[str, Any],
    sampling_params: Mapping[str, Any] | None = None,
    *,
    workers: int = 1,
    batch_size: int = 256,
) -> Dataset:
    """Generates an answer to the `prompt` or `input_ids` of each row of the dataset.

    `flags` are the options of `Engine`. If a row has a `sampling_params` column, its entries override those of the
    `sampling_params` argument. Each row keeps its columns, and gains `text`, `output_ids` and `finish_reason`, or else
    an `error`.
    """
    return dataset.map_batches(
        _Stage,
        fn_constructor_args=(dict(flags), dict(sampling_params or {})),
        batch_size=batch_size,
        batch_format="pyarrow",
        compute=ActorPoolStrategy(size=workers),
        **resources(parse_launch_args(flags)),
    )


class _Stage:
    """The Ray actor that runs one `Engine`.

    Because `__call__` is async, Ray hands the actor several batches of rows at once. The engine therefore stays busy
    while the slowest rows of one batch finish.
    """

    def __init__(self, flags: dict[str, Any], sampling_params: dict[str, Any]) -> None:
        self._engine = Engine(**flags)
        self._sampling_params = sampling_params

    async def __call__(self, batch: pa.Table) -> AsyncIterator[pa.Table]:
        if taken := sorted({*batch.column_names} & {*_RESULT.names}):
            raise ValueError(f"The results would overwrite the column {taken[0]!r}. Rename it.")
        results = pa.Table.from_pylist(await asyncio.gather(*map(self._result, batch.to_pylist())), _RESULT)
        yield pa.table([*batch.columns, *results.columns], [*batch.column_names, *results.column_names])

    async def _result(self, row: dict[str, Any], retried: bool = False) -> dict[str, Any]:
        try:
            reply = await self._reply(row)
        except RequestError as error:
            if error.status == 503:  # The engine is gone, and every later row would fail too.
                raise RuntimeError(error.message) from None
            # A 500 may come from this row, or from the engine dying. If the engine has died, the retry gets a 503.
            if error.status == 500 and not retried:
                return await self._result(row, retried=True)
            return {"error": error.message}
        return reply | {"finish_reason": reply["meta_info"]["finish_reason"]["type"]}

    async def _reply(self, row: dict[str, Any]) -> dict[str, Any]:
        row_params = row.get("sampling_params") or {}
        if not isinstance(row_params, dict):
            raise InvalidRequestError("`sampling_params` must be a dict.")
        # In an Arrow column of dicts, every row has every key, with None for the keys that the row did not set.
        sampling = self._sampling_params | {name: value for name, value in row_params.items() if value is not None}
        reply = await self._engine.async_generate(row.get("prompt"), sampling, row.get("input_ids"))
        if not isinstance(reply, dict):
            raise InvalidRequestError("A row takes one prompt, and an `n` of 1. Repeat the row for more samples.")
        return reply
