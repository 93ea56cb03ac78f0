"""Runs the command that follows `-m headrace` under `ulimit -n 1024`, with `module.NAME=value` set under `api`."""

import importlib
import resource
import sys

from headrace.cli.main import main


def python_flags(settings):
    return [__file__, *(f"{name}={value}" for name, value in settings.items())]


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    command_at = sys.argv.index("-m")
    for setting in sys.argv[1:command_at]:
        path, _, value = setting.partition("=")
        module, _, name = path.rpartition(".")
        setattr(importlib.import_module(f"headrace.api.{module}"), name, int(value))
    sys.exit(main(sys.argv[command_at + 2 :]))
