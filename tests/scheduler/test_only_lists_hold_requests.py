"""A request kept anywhere but in a `RequestList` would be missed by abort, the gauges and the idle test."""

import ast
import gc
import types
from pathlib import Path

import headrace
from headrace.core.constraint import Grammar
from headrace.core.request import Request
from headrace.scheduler.request_list import RequestList
from tests.support.rig import Rig, tokens


def names_request(annotation):
    """A callable that takes a request does not hold one."""
    if isinstance(annotation, ast.Constant) and isinstance(annotation.value, str):
        return annotation.value.isidentifier() and annotation.value == "Request"
    if isinstance(annotation, ast.Subscript) and ast.unparse(annotation.value) == "Callable":
        return False
    is_request = isinstance(annotation, ast.Name) and annotation.id == "Request"
    return is_request or any(map(names_request, ast.iter_child_nodes(annotation)))


def fields_that_hold_requests(source):
    if "headrace.core.request" not in source:
        return []
    return [
        f"{owner.name}: {ast.unparse(node.target)}"
        for owner in ast.walk(ast.parse(source))
        if isinstance(owner, ast.ClassDef) and owner.name != RequestList.__name__
        for node in ast.walk(owner)
        if isinstance(node, ast.AnnAssign)
        and (node in owner.body or isinstance(node.target, ast.Attribute))
        and names_request(node.annotation)
    ]


def test_no_annotated_field_holds_requests():
    sources = [path.read_text() for path in Path(headrace.__file__).parent.rglob("*.py")]
    assert [field for source in sources for field in fields_that_hold_requests(source)] == []


def test_the_annotation_check_sees_both_kinds_of_field():
    source = """
from headrace.core.request import Request
class Sneaky:
    parked: dict[str, list["Request"]]
    def __init__(self):
        self.current: Request | None = None
"""
    assert fields_that_hold_requests(source) == ["Sneaky: parked", "Sneaky: self.current"]


def test_a_busy_engine_reaches_its_requests_only_through_lists():
    """Catches what annotations cannot: fields whose type is inferred."""
    rig = Rig(batch_slots=2, chunk=16, in_flight=2, waiting_timeout=9.0, running_timeout=9.0, policy="lpm")
    rig.submit(tokens(4), 1, withhold=True)
    rig.submit(tokens(4), 50)
    rig.submit(tokens(200, 1))
    rig.submit(tokens(9))
    rig.submit(tokens(9), grammar=Grammar("regex", "3"))
    rig.steps(5)
    seen, unvisited, listed = set(), [rig], 0
    while unvisited:
        thing = unvisited.pop()
        if id(thing) in seen or isinstance(thing, type | types.ModuleType | types.FunctionType):
            continue
        seen.add(id(thing))
        assert not isinstance(thing, Request)
        if isinstance(thing, RequestList):
            listed += len(thing)
        else:
            unvisited += gc.get_referents(thing)
    assert listed == 5
