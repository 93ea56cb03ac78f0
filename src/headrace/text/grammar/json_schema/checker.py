"""Validates finished values with jsonschema-rs, in child processes.

A short schema can make a validator run for hours or overflow its stack, and jsonschema-rs holds the GIL while it works.
A child can be killed, and stalls nothing in the server. It answers one line of JSON with another, and is kept for later
checks. This file is also the child's script, so it imports only the standard library.
"""

import atexit
import importlib.util
import json
import resource
import signal
import subprocess
import sys
import time
from collections import deque
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any

CPU_SECONDS = 1.0  # for one check

_MEMORY_BYTES = 2**30
_REUSE_SECONDS = 0.1  # A child that has worked for longer on one check may hold much memory, so it is not kept.
_MAX_PLACE_CHARS = 120
# In a union, a branch that fails on one of these keywords is probably not the branch that the value was meant for.
_SHAPE_KEYWORDS = ("type", "enum", "required", "additionalProperties", "falseSchema")

_idle: "deque[subprocess.Popen[bytes]]" = deque()


def check(schema: str, text: str | None) -> str | None:
    """Returns a clause that says what is wrong with the JSON in `text`, or None if it is valid.

    Without `text`, it tests only that the schema can be used. It is thread-safe, and blocks until it is done.
    `schema` is the JSON of a pair: a schema of draft 2020-12, and the pattern of each format in it.
    """
    child = _take_child()
    try:
        assert child.stdin and child.stdout and child.stderr
        with suppress(BrokenPipeError):  # If the child has ended, its exit status says why.
            child.stdin.write(json.dumps([schema, text, CPU_SECONDS]).encode() + b"\n")
            child.stdin.flush()
        reply = child.stdout.readline()
    except BaseException:
        _end(child)
        raise
    if not reply:
        cause, status = child.stderr.read().decode(errors="replace")[-300:], child.wait()
        _end(child)
        # No resource limit ends the child in these ways, so the schema and the value are not at fault.
        if status >= 0 or -status in (signal.SIGKILL, signal.SIGTERM):
            raise RuntimeError(f"the schema checker ended with status {status}: {cause}")
        return "checking takes too much time or memory"
    problem, seconds = json.loads(reply)
    if seconds < _REUSE_SECONDS:
        _idle.append(child)
    else:
        _end(child)
    return str(problem) if problem else None


def _take_child() -> "subprocess.Popen[bytes]":
    with suppress(IndexError):
        while (child := _idle.pop()).poll() is not None:
            _end(child)
        return child
    library = importlib.util.find_spec("jsonschema_rs")
    if library is None or library.origin is None:
        raise RuntimeError("jsonschema-rs is not installed")
    command = [sys.executable, "-I", "-S", __file__, str(Path(library.origin).parents[1])]
    pipe = subprocess.PIPE
    # In its own session, the child is spared the Ctrl-C that asks the server to drain. It ends when its input closes.
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True)


def _end(child: "subprocess.Popen[bytes]") -> None:
    with suppress(BrokenPipeError), child:
        child.kill()


@atexit.register
def end_idle_children() -> None:
    with suppress(IndexError):
        while True:
            _end(_idle.pop())


def _main(library_folder: str) -> None:
    for kind, cap in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_AS, _MEMORY_BYTES)):
        with suppress(ValueError, OSError):  # The limit may be lower already, or the system may not have it.
            resource.setrlimit(kind, (cap, cap))
    sys.path.append(library_folder)
    importlib.import_module("jsonschema_rs")  # The first check does not pay for this.
    sys.set_int_max_str_digits(0)
    # The timer's signal must kill the process, even if the server ignores or blocks that signal.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    for line in sys.stdin.buffer:
        schema, text, cpu_seconds = json.loads(line)
        started = time.process_time()
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        problem = _problem(schema, text)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps([problem, time.process_time() - started]), flush=True)


def _problem(schema: str, text: str | None) -> str | None:
    try:
        # Validators are not cached, so that one client's schemas use none of the memory that another's check may need.
        validator = _validator(schema)
        error = None if text is None else next(validator.iter_errors(json.loads(text, parse_float=Decimal)), None)
    except (ValueError, ArithmeticError, RecursionError, MemoryError) as failure:
        cause = str(failure).partition("\n")[0][-_MAX_PLACE_CHARS:]
        return f"checking failed: {cause or type(failure).__name__}"
    return None if error is None else _describe(error)


def _validator(schema: str) -> Any:
    import jsonschema_rs

    # Only the timer limits backtracking. Inside `not`, a regex that gave up would make an invalid value pass.
    patterns = jsonschema_rs.FancyRegexOptions(backtrack_limit=sys.maxsize, syntax="engine")
    document, formats = json.loads(schema, parse_float=Decimal)
    tests = {
        name: jsonschema_rs.Draft202012Validator({"pattern": pattern}, pattern_options=patterns).is_valid
        for name, pattern in formats.items()
    }
    return jsonschema_rs.Draft202012Validator(
        document, formats=dict(tests), validate_formats=True, pattern_options=patterns, offline=True
    )


def _describe(error: Any) -> str:
    """Names the keyword and the place. For a union, it picks the branch that the value came closest to."""
    while branches := [errors for errors in getattr(error.kind, "context", ()) if errors]:
        if len(branches) < len(error.kind.context):  # Several branches of a `oneOf` match.
            break
        closest = max(branches, key=lambda errors: all(each.kind.name not in _SHAPE_KEYWORDS for each in errors))
        error = closest[0]
    kind = error.kind.name  # This is "required" for `dependentRequired` too.
    keyword = error.schema_path[-1] if kind == "required" else kind.removesuffix("Schema")
    place = "".join("/" + str(step).replace("~", "~0").replace("/", "~1") for step in error.instance_path)
    where = json.dumps(place[-_MAX_PLACE_CHARS:]) if place else "the top level"
    return f"`{keyword}` is violated at {where}"


if __name__ == "__main__":
    _main(*sys.argv[1:])
