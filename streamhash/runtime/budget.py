"""The memory budget of a process. Every size that depends on it is worked out here."""

import ctypes
import os
import sys
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import NamedTuple

import psutil

from streamhash import settings
from streamhash.settings import option

_MAX_BLOCK = 32 << 20  # larger blocks are no faster
_MAX_SEGMENT = 128 << 20  # bounds what one deletion or one damaged file makes us read again
_MAX_WAVE = 8 << 20  # memory that is used again is quicker to read into than new memory
_MIN_SHARD = 1 << 20  # a smaller array is stored as one piece
_MIN_BATCH, _MAX_BATCH = 1 << 19, 16 << 20  # smaller batches starve BLAS, and larger ones gain nothing

# Work that cannot be cut up may take this much under any budget. Refusing it would save less memory than the
# libraries take, which the budget does not cover either.
_ALWAYS_ALLOWED = 32_000_000

COPIES_OF_BLOCK = 4  # a task holds a block as it was read, as it was prepared, and twice more in temporaries

held_bytes: ContextVar[int] = ContextVar("streamhash_held_bytes", default=0)


class Budget(NamedTuple):
    """The bytes that a process may use, as three shares that add up to the total."""

    total: int  # the whole budget
    # The first share: what the running job keeps from its start to its end, such as a sample or the weights that it is
    # learning. See `cache.hold`.
    held: int = 0

    @property
    def cache(self) -> int:
        """The second share keeps blocks between passes and shards between queries. It gives way to `held`."""
        return max(0, self.total // 2 - self.held)

    @property
    def work(self) -> int:
        """The third share is for the tasks that are running, all together."""
        return max(0, self.total - self.held - self.cache)

    @property
    def block(self) -> int:
        """The size of one block of rows. A task needs a few, so this lets several tasks share `work`."""
        return min(_MAX_BLOCK, self.total // 32)

    @property
    def batch(self) -> int:
        """The size of one temporary array inside a task."""
        return min(_MAX_BATCH, max(_MIN_BATCH, self.total // 64))

    @property
    def part(self) -> int:
        """The most that one task may read, whether as a stored chunk or as consecutive blocks."""
        return self.total // 8

    @property
    def segment(self) -> int:
        """The size of a new segment. A task takes about three times as much to write it."""
        return min(_MAX_SEGMENT, self.total // 16)

    @property
    def search_state(self) -> int:
        """The half of `work` that a search may fill with what it has found. The other half reads rows and shards."""
        return self.work // 2

    @property
    def shard(self) -> int:
        """The largest segment that is loaded whole while others fill the cache. Laying it out takes as much again."""
        return max(self.total // 4, _MIN_SHARD)

    @property
    def wave(self) -> int:
        """The size of the pages of cells that a search holds at once, if they do not all fit the cache."""
        return min(_MAX_WAVE, self.block)

    def shards_ahead(self, shard_bytes: int) -> int:
        """Return how many shards of this size can be read while another is searched."""
        return max(0, (self.work - self.search_state) // max(1, 2 * shard_bytes) - 1)

    def tasks_at_once(self, task_bytes: float) -> int:
        """Return how many tasks of this size fit into `work`. One is always allowed."""
        return max(1, int(self.work // max(1, task_bytes)))

    def allows(self, size: float) -> bool:
        """Say whether work of this size, which cannot be cut up, may run beside what is held."""
        return self.held + size <= max(self.total, _ALWAYS_ALLOWED)

    def require(self, needs: Mapping[str, float], advice: str) -> None:
        """Add up the named sizes, and refuse the job if they do not fit. `advice` is a sentence without its stop."""
        total = sum(needs.values())
        if not self.allows(total):
            largest = max(needs, key=needs.__getitem__)
            raise ValueError(
                f"This needs {(self.held + total) / 1e6:,.0f} MB, of which {needs[largest] / 1e6:,.0f} MB is for "
                f"{largest}, but the budget is {self.total / 1e6:,.0f} MB. {advice}, or raise {option('memory')}."
            )


def current_budget() -> Budget:
    return Budget(configured_total() or default_total(_worker_limit()), held_bytes.get())


def configured_total() -> int | None:
    return settings.size("memory", minimum="1MB")


def default_total(worker_limit: int | None) -> int:
    """Return half of a Dask worker's limit, or else a quarter of what the machine or the container allows."""
    return worker_limit // 2 if worker_limit else _machine_memory() // 4


def release_freed_memory() -> None:
    """Give freed memory back to the system between two phases of a job.

    glibc keeps it for the thread that used it, so the peaks of phases that run on different threads would add up.
    """
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def batch_rows(width: int) -> int:
    """Return the number of rows with which a float64 temporary of this width stays small."""
    return max(1, current_budget().batch // (8 * max(1, width)))


def batches(n_rows: int, width: int) -> Iterator[slice]:
    """Cut rows into batches of that size. No rows give one empty batch."""
    step = batch_rows(width)
    return (slice(start, min(start + step, n_rows)) for start in range(0, max(1, n_rows), step))


def _worker_limit() -> int | None:
    """Return the memory limit of the Dask worker whose task is running on this thread."""
    workers = sys.modules.get("distributed.worker")
    worker = getattr(workers.thread_state, "execution_state", {}).get("worker") if workers else None
    return worker.memory_manager.memory_limit if worker else None


@cache
def _machine_memory() -> int:
    return min([psutil.virtual_memory().total, *cgroup_limits(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))])


def cgroup_limits(membership: Path, mount: Path) -> list[int]:
    """List the memory limits of this process's control group and of those above it, as Slurm nests them."""
    files = [mount / "memory.max", mount / "memory" / "memory.limit_in_bytes"]
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        if not controllers:  # version 2
            files += [mount / folder / "memory.max" for folder in (group, *group.parents)]
        elif "memory" in controllers.split(","):
            files += [mount / "memory" / folder / "memory.limit_in_bytes" for folder in (group, *group.parents)]
    limits = [file.read_text().strip() for file in files if os.access(file, os.R_OK)]
    return [int(limit) for limit in limits if limit.isdigit()]
