"""The sandboxed Jinja dialect in which chat templates are written."""

import json
import re
import time
from collections.abc import Iterator, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Final, NoReturn

from jinja2 import Template, TemplateError, nodes, pass_context
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from headrace.core.errors import Field, InvalidRequestError
from headrace.utils.cancellation import check_cancelled

# The CPU time that one render may take. Some templates are quadratic in the number of messages.
MAX_RENDER_SECONDS: Final = 5

_CHECK_EVERY_SECONDS: Final = 0.01
_MAX_INT_BITS: Final = 4096
_MAX_REPEATED_ITEMS: Final = 1 << 26
_LIST_METHODS: Final = ("append", "pop")
_BEYOND_ASCII: Final = re.compile(r"[^\x00-\x7e\ud800-\udfff]+")


class _RenderBudget:
    def __init__(self) -> None:
        self._deadline = time.thread_time() + MAX_RENDER_SECONDS
        self._next_check = 0.0

    def check(self) -> None:
        # The monotonic clock is much cheaper to read than the thread's CPU clock, so the monotonic clock decides when
        # it is time to read the other.
        if (now := time.monotonic()) < self._next_check:
            return
        self._next_check = now + _CHECK_EVERY_SECONDS
        check_cancelled()
        if time.thread_time() > self._deadline:
            problem = f"The chat template needs more than the limit of {MAX_RENDER_SECONDS} s for these "
            raise TemplateTooSlowError((problem, Field("messages"), "."))


_budget: Final[ContextVar[_RenderBudget | None]] = ContextVar("budget", default=None)


class TemplateTooSlowError(InvalidRequestError):
    pass


@contextmanager
def render_budget() -> Iterator[None]:
    """Makes a render inside the block stop at the time limit, or when its caller is cancelled.

    Nested blocks share the limit of the outermost.
    """
    token = _budget.set(_budget.get() or _RenderBudget())
    try:
        yield
    finally:
        _budget.reset(token)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only renders its body."""

    def __init__(self, environment: ImmutableSandboxedEnvironment) -> None:
        super().__init__(environment)
        self.tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _ScratchList(list[Any]):
    """A list that the template itself created with `[]`. Kimi K2's template keeps a queue of call ids in one."""


class _ScratchLists(NodeTransformer):
    def visit_List(self, node: nodes.List) -> nodes.Node:  # noqa: N802 - Jinja finds the method by the node's class
        if node.items:
            return self.generic_visit(node)
        return nodes.Filter(node, "scratch_list", [], [], None, None, lineno=node.lineno, environment=node.environment)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Caches the attribute checks, which depend only on a type and a name, and otherwise dominate render time.

    The sandbox keeps a template from changing its inputs, but lets it change a `_ScratchList`.
    """

    intercepted_binops = frozenset(("*", "**"))

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._is_safe: dict[tuple[type, str], bool] = {}

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if (key := (type(obj), attr)) not in self._is_safe:
            is_scratch = isinstance(obj, _ScratchList) and attr in _LIST_METHODS
            self._is_safe[key] = is_scratch or super().is_safe_attribute(obj, attr, value)
        return self._is_safe[key]

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        """Refuses a huge product or power, because one operation cannot be stopped at the time limit."""
        if operator == "**":
            is_huge = isinstance(left, int) and isinstance(right, int) and left.bit_length() * right > _MAX_INT_BITS
        elif isinstance(left, int) and isinstance(right, int):
            is_huge = left.bit_length() + right.bit_length() > _MAX_INT_BITS
        else:
            items, times = (right, left) if isinstance(left, int) else (left, right)
            is_huge = isinstance(items, Sized) and isinstance(times, int) and len(items) * times > _MAX_REPEATED_ITEMS
        if is_huge:
            raise TemplateError(f"The result of {operator} would be too large.")
        return super().call_binop(context, operator, left, right)


def compile_template(source: str) -> Template:
    """Compiles a template. Each loop iteration and macro call first checks the time limit of `render_budget`."""
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
    environment.filters["tojson"] = _to_json
    environment.filters["check_budget"] = _check_budget
    environment.filters["scratch_list"] = pass_context(lambda *_: _ScratchList())
    tree = environment.parse(source)
    if any(node.attr in _LIST_METHODS for node in tree.find_all(nodes.Getattr)):
        _ScratchLists().visit(tree)
    bodies: list[nodes.For | nodes.Macro] = [*tree.find_all(nodes.For), *tree.find_all(nodes.Macro)]
    for repeated in bodies:
        check = nodes.ExprStmt(nodes.Filter(nodes.Const(None), "check_budget", [], [], None, None))
        repeated.body.insert(0, check.set_lineno(repeated.lineno).set_environment(environment))
    return environment.from_string(tree, globals={"raise_exception": _raise, "strftime_now": _format_now})


@pass_context  # Without this, Jinja would call the filter only once, at compile time.
def _check_budget(*_: object) -> None:
    if budget := _budget.get():
        budget.check()


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Replaces Jinja's `tojson`, which escapes HTML and sorts keys. No model was trained on that output."""
    if isinstance(value, Iterator):  # the result of a filter such as `map`
        value = list(value)
    text = json.dumps(value, ensure_ascii=False, indent=indent, **options)
    # Lone surrogates are not escaped, because they are the placeholders for images and for masked characters; see
    # `control_tokens.py`.
    return _BEYOND_ASCII.sub(lambda run: json.dumps(run[0])[1:-1], text) if ensure_ascii else text


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


def _format_now(format: str) -> str:
    return time.strftime(format)
