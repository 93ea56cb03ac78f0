"""Compiles a grammar once in a disposable subprocess, to learn whether it is safe to compile in the server.

A short grammar can make llguidance run for hours, take all memory or overflow its stack. In a thread, none of these
could be stopped without ending the server. This file is also the child's script. It imports only the standard library,
so that the child starts in milliseconds.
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
# This is less than a thread of the server has, so a grammar that fits in the child also fits there.
_STACK_BYTES = 6 * 2**20
_POLL_SECONDS = 0.05
_BYTES_PER_CHAR = 128  # the estimated memory per character of source, for systems without /proc


def try_compiling(source: str, limits: dict[str, int], llguidance_folder: str, poll: Callable[[], None]) -> int | None:
    """Returns the bytes of memory that compiling took, or None if the child hit a resource limit.

    The result does not say whether the grammar is valid. `poll` is called repeatedly while the child runs. If it
    raises, the child is killed.
    """
    # These are imported here because the child does not need them.
    import signal
    import subprocess

    command = [sys.executable, "-I", "-S", __file__, llguidance_folder, json.dumps(limits), str(CPU_SECONDS)]
    pipe = subprocess.PIPE
    # In its own session, the child is spared the Ctrl-C that asks the server to drain.
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True) as child:
        try:
            assert child.stdin
            with suppress(BrokenPipeError):  # If the child has ended, its exit status says why.
                child.stdin.write(source.encode())
            while True:
                poll()
                with suppress(subprocess.TimeoutExpired):
                    output, errors = child.communicate(timeout=_POLL_SECONDS)
                    break
        finally:
            child.kill()
    # This is a failure of the trial, and not of the grammar. A resource limit never kills the child with SIGKILL or
    # SIGTERM, so those two signals come from outside, for example from the OOM killer.
    if child.returncode > 0 or -child.returncode in (signal.SIGKILL, signal.SIGTERM):
        cause = errors.decode(errors="replace")[-300:]
        raise RuntimeError(f"the trial compilation ended with status {child.returncode}: {cause}")
    if child.returncode:
        return None
    measured_bytes = int(output or 0)
    return measured_bytes or _BYTES_PER_CHAR * len(source)


def _main(llguidance_folder: str, limits: str, cpu_seconds: str) -> None:
    caps = {resource.RLIMIT_CORE: 0, resource.RLIMIT_CPU: int(cpu_seconds), resource.RLIMIT_AS: _MEMORY_BYTES}
    for kind, cap in caps.items():
        # The hard limit on CPU time is a second higher, so that the child dies of SIGXCPU and not of SIGKILL.
        hard_cap = cap + 1 if kind == resource.RLIMIT_CPU else cap
        with suppress(ValueError, OSError):  # The limit may be lower already, or the system may not have it.
            resource.setrlimit(kind, (cap, hard_cap))
    sys.path.append(llguidance_folder)
    # Import only llguidance's native module, because the package around it takes several times as long.
    native = importlib.import_module("_lib")
    # The child compiles against a vocabulary of single bytes, which lacks the model's special tokens. Replace each
    # reference to one of them, written `<[id]>` in Lark, with id 0.
    source = re.sub(r"(?m): <\[\d+\]>$", ": <[0]>", sys.stdin.buffer.read().decode())
    tokens, parser_limits = native.LLTokenizer("byte", slices=[]), native.LLParserLimits(**json.loads(limits))

    def compile_and_measure() -> None:
        # Compile a trivial grammar first, so that llguidance's one-time allocations are not measured.
        native.LLMatcher(tokens, "start: %json {}", log_level=0).compute_bitmask()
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
