"""How much memory this process may have, and how much it holds."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

#: For each version of cgroups: its controller's name, where that is mounted, and the limit's file.
_CGROUP_LIMITS = (
    ("", "sys/fs/cgroup", "memory.max"),
    ("memory", "sys/fs/cgroup/memory", "memory.limit_in_bytes"),
)


def memory_limit(root: Path = Path("/")) -> int:
    """The machine's memory in bytes, or a container's or a job's share of it where that is less."""
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *_cgroup_limits(root)])


def resident_bytes() -> int:
    """What this process holds now; 0 where the system does not say."""
    pages = _read(Path("/proc/self/statm")).split()
    return int(pages[1]) * os.sysconf("SC_PAGE_SIZE") if pages else 0


def _cgroup_limits(root: Path) -> Iterator[int]:
    """The limits of this process's group and of every group above it, which all apply."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        group = PurePosixPath(path.lstrip("/"))
        for controller, mount, name in _CGROUP_LIMITS:
            if controller in controllers.split(","):
                texts = (_read(root / mount / each / name) for each in (group, *group.parents))
                yield from (int(text) for text in texts if text.isdecimal())


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
