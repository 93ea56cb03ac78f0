"""Compiles a grammar once in a disposable subprocess, to learn whether it is safe to compile in the server.

A short grammar can make llguidance run for hours, take all memory or overflow its stack, and a thread survives none of
these. This file is also the child's script, so it imports only the standard library, and starts in milliseconds.
"""

import importlib
import json
import re
import resource
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

CPU_SECONDS = 10

_MEMORY_BYTES = 2**30
_STACK_BYTES = 6 * 2**20  # less than a thread of the server has
_POLL_SECONDS = 0.05
_BYTES_PER_CHAR = 128  # memory per source character; an estimate for systems without /proc


def try_compiling(source: str, limits: dict[str, int], llguidance_folder: str, poll: Callable[[], None]) -> int | None:
    """Returns the bytes that compiling took, or None if it hit a resource limit. Neither says if the grammar is valid.

    `poll` is called while the child runs, and can raise to kill it.
    """
    import signal  # the child has no use for these
    import subprocess

    command = [sys.executable, "-I", "-S", __file__, llguidance_folder, json.dumps(limits), str(CPU_SECONDS)]
    pipe = subprocess.PIPE
    # In its own session, the child is spared the Ctrl-C that asks the server to drain.
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True) as child:
        try:
            assert child.stdin
            with suppress(BrokenPipeError):  # its status says why it has ended
                child.stdin.write(source.encode())
            while True:
                poll()
                with suppress(subprocess.TimeoutExpired):
                    output, errors = child.communicate(timeout=_POLL_SECONDS)
                    break
        finally:
            child.kill()
    # The resource limits kill the child with other signals. These two come from outside, as from the OOM killer.
    if child.returncode > 0 or -child.returncode in (signal.SIGKILL, signal.SIGTERM):
        cause = errors.decode(errors="replace")[-300:]
        raise RuntimeError(f"the trial compilation ended with status {child.returncode}: {cause}")
    return None if child.returncode else int(output or 0) or _BYTES_PER_CHAR * len(source)


def _main(llguidance_folder: str, limits: str, cpu_seconds: str) -> None:
    caps = {resource.RLIMIT_CORE: 0, resource.RLIMIT_CPU: int(cpu_seconds), resource.RLIMIT_AS: _MEMORY_BYTES}
    for kind, cap in caps.items():
        with suppress(ValueError, OSError):  # the cap is lower already, or the system has no such cap
            resource.setrlimit(kind, (cap, cap + (kind == resource.RLIMIT_CPU)))  # SIGXCPU comes before SIGKILL
    sys.path.append(llguidance_folder)
    native = importlib.import_module("_lib")  # the package around it takes several times as long to import
    # The child's vocabulary is single bytes, so any one id stands for the model's special tokens.
    source = re.sub(r"(?m): <\[\d+\]>$", ": <[0]>", sys.stdin.buffer.read().decode())
    tokens, parser_limits = native.LLTokenizer("byte", slices=[]), native.LLParserLimits(**json.loads(limits))

    def compile_and_measure() -> None:
        native.LLMatcher(tokens, "start: %json {}", log_level=0).compute_bitmask()  # first uses take memory too
        before = _private_bytes()
        matcher = native.LLMatcher(tokens, source, log_level=0, limits=parser_limits)
        matcher.compute_bitmask()
        sys.stdout.write(str(max(_private_bytes() - before, 0)))

    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=compile_and_measure).start()


def _private_bytes() -> int:
    with suppress(OSError), open("/proc/self/statm") as file:  # noqa: PTH123 (pathlib is slow to import)
        _, resident, shared, *_ = map(int, file.read().split())
        return (resident - shared) * resource.getpagesize()
    return 0


if __name__ == "__main__":
    _main(*sys.argv[1:])
