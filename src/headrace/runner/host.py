"""Finds how many threads and how much memory this process may use."""

import ctypes
import os
import subprocess
import sys
from collections.abc import Set
from pathlib import Path

from headrace.runner import cgroups


def usable_threads() -> tuple[int, str]:
    """Returns how many threads can compute at once, and the reason for the log."""
    if sys.platform == "darwin":
        return _performance_cores(), "the performance cores"
    return threads_for(os.sched_getaffinity(0), Path("/"))


def threads_for(cpus: Set[int], root: Path) -> tuple[int, str]:
    """Returns the thread count for a process that may run on `cpus`, and the reason. `root` holds /sys and /proc."""
    topology = root / "sys/devices/system/cpu"
    # A physical core is identified by its list of hyperthreads, or by the CPU's number if there is no such list.
    cores = {tuple(cgroups.read_words(topology / f"cpu{cpu}/topology/thread_siblings_list")) or cpu for cpu in cpus}
    candidates = [(len(cpus), "the CPUs that this process may run on")]
    # Hyperthreads share their core's vector units, so they are left idle unless that leaves a single thread.
    if len(cores) > 1:
        candidates.append((len(cores), f"the physical cores behind {len(cpus)} CPUs"))
    # The quota is rounded down, because a throttled thread holds up all the others at the next barrier.
    if (quota := cgroups.cpu_quota(root)) is not None:
        candidates.append((max(1, int(quota)), f"a cgroup quota of {quota:g} CPUs"))
    return min(candidates, key=lambda candidate: candidate[0])


def available_memory(root: Path = Path("/")) -> int:
    """Returns the bytes that can be allocated without swapping or an out-of-memory kill."""
    kibibytes = cgroups.read_table(root / "proc/meminfo").get("MemAvailable:")
    if kibibytes is None:
        # macOS keeps its memory full and makes room on demand, so its count of free pages says little.
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * 3 // 4
    headroom = cgroups.memory_headroom(root)
    return kibibytes * 1024 if headroom is None else min(kibibytes * 1024, headroom)


def trim_heap() -> None:
    """Returns freed memory to the OS. Glibc keeps freed arrays of up to 32 MiB; other C libraries need no call."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _performance_cores() -> int:
    # Older Intel Macs have only the second name, and -i ignores an unknown one.
    command = ["/usr/sbin/sysctl", "-in", "hw.perflevel0.physicalcpu", "hw.physicalcpu"]
    return int(subprocess.run(command, capture_output=True, check=True).stdout.split()[0])
