"""The processes that a server has started."""

import subprocess

ENDLESS = {"input_ids": [5, 6, 7], "sampling_params": {"max_new_tokens": 100_000, "ignore_eos": True}}


def descendants(pid):
    """Returns the command line of each descendant of `pid`, by pid."""
    table = subprocess.run(["ps", "-Awwo", "pid=,ppid=,args="], capture_output=True, text=True, check=True).stdout
    rows, found = [line.split(maxsplit=2) for line in table.splitlines()], {}
    parents = {pid}
    while children := {int(row[0]): row[-1] for row in rows if int(row[1]) in parents}:
        found |= children
        parents = set(children)
    return found


def rank_process(pid, rank):
    marker = f"headrace.runner.distributed.follower {rank}" if rank else "headrace.engine.worker"
    (found,) = [child for child, command in descendants(pid).items() if marker in command]
    return found


def is_alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")
