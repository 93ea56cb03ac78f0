"""The graph of a traced forward pass, and its lowering to a list of native operations."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeAlias

from headrace._native import Buffer, RowKind, SelectLogitsRows

if TYPE_CHECKING:
    from headrace._native import _Operation

Build: TypeAlias = Callable[..., "_Operation"]  # takes the buffers of the inputs, then that of the output
FreeBuffers: TypeAlias = defaultdict[tuple[int, RowKind], list[Buffer]]  # unused buffers, by width and row kind


@dataclass(eq=False)
class Node:
    """An operation and the activation that it produces."""

    build: Build
    inputs: tuple[Node, ...]
    width: int
    row_kind: RowKind
    row_wise: bool = False  # whether each output row depends only on the same input row, with no side effects
    in_place: bool = False  # whether the output may reuse the buffer of the last input


def logits_rows_node(x: Node) -> Node:
    return Node(SelectLogitsRows, (x,), x.width, RowKind.logits)


def prune_rows(nodes: list[Node], result: Node) -> tuple[list[Node], Node]:
    """Rewrites the graph so that a node whose output is needed only for logits is computed only for the logits rows.

    The logits rows are the tokens whose logits were requested. Most of a model's last layer then runs for only one
    token of a prompt. Returns the new nodes and result.
    """
    need_all_rows = _nodes_needing_all_rows(nodes)
    kept: list[Node] = []
    pruned: dict[Node, Node] = {}

    def pruned_form(node: Node) -> Node:
        if node not in pruned:
            if node.row_kind is RowKind.logits:
                return node
            pruned[node] = logits_rows_node(node)
            kept.append(pruned[node])
        return pruned[node]

    for node in nodes:
        if node in need_all_rows:
            kept.append(node)
        elif node.build is SelectLogitsRows:
            pruned[node] = pruned_form(node.inputs[0])
        else:
            inputs = tuple(map(pruned_form, node.inputs))
            pruned[node] = replace(node, inputs=inputs, row_kind=RowKind.logits)
            kept.append(pruned[node])
    return kept, pruned_form(result)


def _nodes_needing_all_rows(nodes: list[Node]) -> set[Node]:
    found: set[Node] = set()
    for node in reversed(nodes):
        if node in found or not (node.row_wise or node.build is SelectLogitsRows):
            found.update((node, *node.inputs))
    return found


def lower(nodes: list[Node], result: Node, capacity: int, free: FreeBuffers) -> tuple[list[_Operation], Buffer]:
    """Assigns each node a buffer, reusing those whose last reader has run.

    Returns the native operations and the result's buffer. `free` holds the buffers that are not in use, and is updated
    in place. Forward passes that never run at the same time can be given the same `free`, and then share buffers.
    """
    last_reader = {source: node for node in nodes for source in node.inputs if source is not result}
    buffers: dict[Node, Buffer] = {}
    operations = []
    for node in nodes:
        last_read = [source for source in dict.fromkeys(node.inputs) if last_reader.get(source) is node]
        if node.in_place and node.inputs[-1] in last_read and node.inputs[-1] not in node.inputs[:-1]:
            buffers[node] = buffers[last_read.pop()]
        else:
            spare = free[node.width, node.row_kind]
            buffers[node] = spare.pop() if spare else Buffer(capacity, node.width, node.row_kind)
        operations.append(node.build(*(buffers[source] for source in node.inputs), buffers[node]))
        for source in last_read:
            free[source.width, source.row_kind].append(buffers[source])
    free[result.width, result.row_kind].append(buffers[result])
    return operations, buffers[result]
