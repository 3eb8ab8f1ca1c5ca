import os

import psutil
import pytest

from faultlib.core.runtime import configure_allocator, get_usable_memory

V1, V2, UNLIMITED = "memory.limit_in_bytes", "memory.max", 9223372036854771712
CGROUP_CASES = {
    "v2 container": ("0::/", {V2: 500}),
    "v2 job": ("0::/slurm/job/step", {f"slurm/job/{V2}": 500, f"slurm/job/step/{V2}": "max"}),
    "v2 within a container": ("0::/a", {V2: 900, f"a/{V2}": 500, f"b/{V2}": 100}),
    "v1 container": ("5:cpu:/\n4:memory:/docker/abc\n0::/", {f"memory/{V1}": 500}),
    "v1 job": ("4:memory:/a/b", {f"memory/a/{V1}": 500, f"memory/a/b/{V1}": UNLIMITED}),
    "v1 within a container": ("4:memory:/docker/abc/a", {f"memory/a/{V1}": 500}),
    "v1 with a colon": ("4:memory:/pod:abc", {f"memory/pod:abc/{V1}": 500}),
}


def write_cgroup_files(root, memberships, limits):
    files = {f"sys/fs/cgroup/{name}": limit for name, limit in limits.items()}
    for name, text in (files | {"proc/self/cgroup": memberships}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


@pytest.mark.parametrize("case", CGROUP_CASES)
def test_usable_memory_is_lowest_cgroup_limit(tmp_path, case):
    assert get_usable_memory(write_cgroup_files(tmp_path, *CGROUP_CASES[case])) == 500


def test_usable_memory_defaults_to_physical_memory(tmp_path):
    total = psutil.virtual_memory().total
    assert get_usable_memory(tmp_path) == total
    write_cgroup_files(tmp_path, "4:memory:/\n0::/", {V2: "max", f"memory/{V1}": UNLIMITED})
    assert get_usable_memory(tmp_path) == total


def test_configure_allocator_sets_environment_defaults(monkeypatch):
    monkeypatch.setattr(os, "environ", {"MALLOC_TRIM_THRESHOLD_": "1"})
    configure_allocator()
    assert os.environ == {"MALLOC_TRIM_THRESHOLD_": "1", "MALLOC_MMAP_THRESHOLD_": str(2**25)}
