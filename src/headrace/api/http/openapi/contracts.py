"""Each operation's contract, by its first path."""

from headrace.api.http.app import OPERATIONS

CONTRACTS = {operation.paths[0]: operation.contract for operation in OPERATIONS}
