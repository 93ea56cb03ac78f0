"""Compiles a grammar once in a process that can be lost.

A short grammar can make llguidance run for hours, take all memory or overflow its stack, and a thread survives none of
these. This file is also the child's script, so it imports only the standard library, and starts in milliseconds.
"""

import importlib
import json
import re
import resource
import sys
import threading
from contextlib import suppress

CPU_SECONDS = 10

_MEMORY_BYTES = 2**30
_STACK_BYTES = 6 * 2**20  # less than a thread of the server has


def survives_compiling(source: str, limits: dict[str, int], llguidance_folder: str) -> bool:
    """Says nothing of whether the grammar is valid."""
    import subprocess  # the child has no use for it

    command = [sys.executable, "-I", "-S", __file__, llguidance_folder, json.dumps(limits), str(CPU_SECONDS)]
    # In its own session, the child is spared the Ctrl-C that asks the server to drain.
    child = subprocess.run(command, input=source.encode(), capture_output=True, start_new_session=True, check=False)
    if child.returncode > 0:
        raise RuntimeError(f"the trial compilation could not run: {child.stderr.decode(errors='replace')[-300:]}")
    return child.returncode == 0


def _main(llguidance_folder: str, limits: str, cpu_seconds: str) -> None:
    caps = {resource.RLIMIT_CORE: 0, resource.RLIMIT_CPU: int(cpu_seconds), resource.RLIMIT_AS: _MEMORY_BYTES}
    for kind, cap in caps.items():
        with suppress(ValueError, OSError):  # the cap is lower already, or the system has no such cap
            resource.setrlimit(kind, (cap, cap))
    sys.path.append(llguidance_folder)
    native = importlib.import_module("_lib")  # the package around it takes several times as long to import
    # The child's vocabulary is single bytes, so any one id stands for the model's special tokens.
    source = re.sub(r"(?m): <\[\d+\]>$", ": <[0]>", sys.stdin.buffer.read().decode())
    tokens, parser_limits = native.LLTokenizer("byte", slices=[]), native.LLParserLimits(**json.loads(limits))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(
        target=lambda: native.LLMatcher(tokens, source, log_level=0, limits=parser_limits).compute_bitmask()
    ).start()


if __name__ == "__main__":
    _main(*sys.argv[1:])
