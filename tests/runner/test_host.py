import pytest

from headrace.runner.host import available_memory, threads_for

MIB = 2**20
V2 = {
    "proc/self/cgroup": "0::/pods/pod/app\n",
    "proc/self/mountinfo": "30 20 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n",
}
# Docker mounts only the container's own part of each v1 tree.
V1 = {
    "proc/self/cgroup": "4:memory:/docker/id/app\n3:cpu,cpuacct:/docker/id/app\n2:cpuset:/other\n",
    "proc/self/mountinfo": (
        "30 20 0:26 /docker/id /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct\n"
        "31 20 0:27 /docker/id /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n"
    ),
}


def machine(root, proc, groups):
    files = {"proc/meminfo": "MemFree:  1024 kB\nMemAvailable:  8388608 kB\n"} | proc
    for name, text in (files | {f"sys/fs/cgroup/{name}": text for name, text in groups.items()}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(text))
    return root


def v1_quota(group, quota):
    return {f"cpu,cpuacct/{group}/cpu.cfs_quota_us": quota, f"cpu,cpuacct/{group}/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("proc", "groups", "threads"),
    [
        (V2, {"pods/pod/app/cpu.max": "250000 100000\n"}, 2),
        (V2, {"pods/pod/app/cpu.max": "max 100000\n", "pods/cpu.max": "300000 100000\n"}, 3),
        (V2, {"pods/pod/app/cpu.max": "800000 100000\n", "cpu.max": "400000 100000\n"}, 4),
        (V2, {"pods/pod/app/cpu.max": "50000 100000\n"}, 1),
        (V2, {"pods/pod/app/cpu.max": "6400000 100000\n"}, 16),
        (V1, v1_quota(".", 250000) | v1_quota("app", -1), 2),
        (V1, v1_quota(".", 800000) | v1_quota("app", 300000), 3),
        (V1, v1_quota(".", -1), 16),
        ({}, {}, 16),
    ],
)
def test_a_quota_limits_sixteen_visible_cores(tmp_path, proc, groups, threads):
    count, reason = threads_for(set(range(16)), machine(tmp_path, proc, groups))
    assert count == threads
    assert ("cgroup quota" in reason) == (threads < 16)


@pytest.mark.parametrize(("cpus", "threads"), [(range(16), 8), ([4, 5], 2), ([0, 1, 8], 2), ([0, 8], 2), ([3], 1)])
def test_threads_follow_the_physical_cores_of_the_affinity_mask(tmp_path, cpus, threads):
    siblings = {
        f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 8},{cpu % 8 + 8}\n"
        for cpu in range(16)
    }
    assert threads_for(set(cpus), machine(tmp_path, siblings, {}))[0] == threads


@pytest.mark.parametrize(
    ("proc", "groups", "mebibytes"),
    [
        ({}, {}, 8192),
        (V2, {"pods/pod/app/memory.max": "max\n"}, 8192),
        (V2, {"pods/memory.max": "max\n", "pods/memory.high": 512 * MIB}, 512),
        (V2, {"pods/memory.high": 512 * MIB, "pods/memory.current": 600 * MIB}, 0),
        (
            V2,
            {
                "pods/pod/app/memory.max": 4096 * MIB,
                "pods/pod/memory.max": 1024 * MIB,
                "pods/pod/memory.current": 900 * MIB,
                "pods/pod/memory.stat": f"anon {200 * MIB}\nactive_file {300 * MIB}\ninactive_file {400 * MIB}\n",
            },
            824,
        ),
        (V1, {"memory/memory.limit_in_bytes": 9223372036854771712}, 8192),
        (
            V1,
            {
                "memory/memory.limit_in_bytes": 1024 * MIB,
                "memory/memory.usage_in_bytes": 900 * MIB,
                "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {400 * MIB}\n",
            },
            524,
        ),
    ],
)
def test_available_memory_is_the_tightest_limit_with_page_cache_counted_free(tmp_path, proc, groups, mebibytes):
    assert available_memory(machine(tmp_path, proc, groups)) == mebibytes * MIB


def test_memory_is_known_without_a_proc_folder(tmp_path):
    assert available_memory(tmp_path) > 256 * MIB
