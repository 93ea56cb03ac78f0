"""`headrace`, with two kinds of work that hang until a file exists: faulty_server.py FILE -m headrace serve ..."""

import sys
import time
from pathlib import Path

from headrace.cli.main import main
from headrace.runner.model_runner import ModelRunner
from headrace.text.grammar.compiler import GrammarCompiler

STUCK_PROMPT = [13, 13, 13]
SLOW_GRAMMAR = "slow to compile"


def hang(owner, name, applies, release):
    original = getattr(owner, name)

    def hanging(self, work):
        while applies(work) and not release.exists():
            time.sleep(0.01)
        return original(self, work)

    setattr(owner, name, hanging)


if __name__ == "__main__":
    release = Path(sys.argv[1])
    hang(ModelRunner, "launch", lambda plan: any(each.tokens == STUCK_PROMPT for each in plan.scheduled_reqs), release)
    hang(GrammarCompiler, "_compile", lambda grammar: grammar.text == SLOW_GRAMMAR, release)
    sys.exit(main(sys.argv[4:]))
