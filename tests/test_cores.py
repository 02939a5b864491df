"""The cores that a process may use, from made-up files of its control groups."""

import os

import pytest

from dnnkit.backends.cpu import threads
from dnnkit.core import cores

V1 = "4:memory:/other\n3:cpu,cpuacct:/jobs/mine\n0::/\n"
NO_QUOTA = 1024


def version_1(group, allowed):
    return {f"cpu/{group}/cpu.cfs_quota_us": allowed, f"cpu/{group}/cpu.cfs_period_us": 100000}


QUOTAS = {  # the process's groups, the files, and the cores
    "v2_container": ("0::/\n", {"cpu.max": "250000 100000"}, 3),
    "v2_unlimited": ("0::/\n", {"cpu.max": "max 100000"}, NO_QUOTA),
    "v2_service": ("0::/system.slice/a:b.service\n", {"system.slice/a:b.service/cpu.max": "200000 100000"}, 2),
    "v2_parent": ("0::/pod/mine\n", {"pod/cpu.max": "100000 50000", "pod/mine/cpu.max": "800000 100000"}, 2),
    "v2_sibling": ("0::/pod/mine\n", {"pod/other/cpu.max": "100000 100000"}, NO_QUOTA),
    "v1_container": (V1, version_1(".", 50000), 1),
    "v1_job": (V1, version_1(".", -1) | version_1("jobs/mine", 400000), 4),
    "v1_parent": (V1, version_1("jobs", 300000) | version_1("jobs/mine", -1), 3),
    "v1_unlimited": (V1, version_1(".", -1), NO_QUOTA),
    "groups_hidden": ("", {"cpu.max": "100000 100000"}, 1),
    "no_files": ("", {}, NO_QUOTA),
}


@pytest.mark.parametrize(("groups", "files", "expected"), QUOTAS.values(), ids=QUOTAS)
def test_a_quota(groups, files, expected, tmp_path):
    texts = {f"sys/fs/cgroup/{name}": f"{text}\n" for name, text in files.items()} | {"proc/self/cgroup": groups}
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cores.quota(str(tmp_path)) == expected


def test_the_default_keeps_to_the_quota(monkeypatch):
    monkeypatch.setattr(cores, "quota", lambda: 1)
    assert threads.count() == 1


def test_the_default_keeps_to_the_affinity():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed)])
    try:
        assert threads.count() == 1
    finally:
        os.sched_setaffinity(0, allowed)
