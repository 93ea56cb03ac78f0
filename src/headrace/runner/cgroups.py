"""Reads the CPU and memory limits of this process's Linux cgroup, v1 or v2. The limits of its ancestors apply too."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def read_words(path: Path) -> list[str]:
    """Returns the file's words, or none if this kernel or sandbox does not offer the file."""
    return [word for line in _read_lines(path) for word in line.split()]


def read_table(path: Path) -> dict[str, int]:
    """Parses a file whose lines each hold a name and a number."""
    return {words[0]: int(words[1]) for words in map(str.split, _read_lines(path)) if len(words) > 1}


def cpu_quota(root: Path) -> float | None:
    """Returns the tightest CPU quota in cores, or None if there is no quota."""
    quotas = []
    for group in _cgroup_directories(root, "cpu"):
        words = read_words(group / "cpu.max")
        words = words or read_words(group / "cpu.cfs_quota_us") + read_words(group / "cpu.cfs_period_us")
        # Without a limit, the first word is "max" or "-1".
        if len(words) == 2 and words[0].isdigit():
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas, default=None)


def memory_headroom(root: Path) -> int | None:
    """Returns the bytes left under the tightest limit. Page cache counts as free, since it is reclaimed on demand."""
    headrooms = []
    for group in _cgroup_directories(root, "memory"):
        if limits := _numbers(group, "memory.max", "memory.high", "memory.limit_in_bytes"):
            stat = read_table(group / "memory.stat")
            cache = sum(stat.get(f"total_{kind}", stat.get(kind, 0)) for kind in ("active_file", "inactive_file"))
            used = sum(_numbers(group, "memory.current", "memory.usage_in_bytes"))
            headrooms.append(max(0, min(limits) - max(0, used - cache)))
    return min(headrooms, default=None)


def _numbers(group: Path, *files: str) -> list[int]:
    return [int(word) for file in files for word in read_words(group / file) if word.isdigit()]


def _read_lines(path: Path) -> list[str]:
    try:
        return path.read_text(errors="surrogateescape").splitlines()
    except OSError:
        return []


def _cgroup_directories(root: Path, controller: str) -> Iterator[Path]:
    """Yields the directories of this process's cgroup and of its visible ancestors."""
    # This process's cgroup for each controller. Version 2 names no controller, so its key is the empty string.
    memberships: dict[str, PurePosixPath] = {}
    for line in _read_lines(root / "proc/self/cgroup"):
        _, controllers, group = line.split(":", 2)
        memberships |= dict.fromkeys(controllers.split(","), PurePosixPath(group))
    for line in _read_lines(root / "proc/self/mountinfo"):
        mount, _, filesystem = line.partition(" - ")
        kind, *_, options = filesystem.split()
        if kind == "cgroup2" or (kind == "cgroup" and controller in options.split(",")):
            mounted_group, mount_point = mount.split()[3:5]
            own = memberships.get("" if kind == "cgroup2" else controller, PurePosixPath())
            # A container is often shown only its own part of the tree.
            inside = own.relative_to(mounted_group) if own.is_relative_to(mounted_group) else PurePosixPath()
            yield from (root / mount_point.lstrip("/") / level for level in (inside, *inside.parents))
