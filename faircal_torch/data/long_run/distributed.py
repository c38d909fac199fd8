"""The processes that torchrun starts, as a leader and its workers."""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from itertools import chain, zip_longest
from typing import Any
from uuid import uuid4

import torch.distributed as dist

from ...core.devices import resolve_device
from ...core.errors import SetupError

# Workers wait while the leader reads an earlier result. A dead peer is noticed at once regardless.
PATIENCE = timedelta(hours=12)


@dataclass(frozen=True)
class Processes:
    """The processes of a job, as one of them sees it. By default it is alone, and the leader."""

    rank: int = 0
    count: int = 1
    local_rank: int = 0

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def device(self, wanted: str | None) -> str:
        """The device that was asked for. Plain "cuda" gives each process a GPU of its own."""
        device = str(resolve_device(wanted))
        return f"cuda:{self.local_rank}" if self.count > 1 and device == "cuda" else device

    def share[T](self, items: list[T]) -> list[T]:
        """This process's part of the work."""
        return items[self.rank :: self.count]

    def collect[T](self, items: Iterable[T]) -> Iterator[T]:
        """Stream every process's items to the leader. A worker sends its own and yields nothing."""
        if self.is_leader:
            others = (self._received_from(rank) for rank in range(1, self.count))
            for turn in zip_longest(items, *others):
                yield from (item for item in turn if item is not None)
        else:
            for item in chain(items, [None]):
                with _contact():
                    dist.send_object_list([item], dst=0)

    def broadcast[T](self, value: T) -> T:
        """The leader's `value`, in every process."""
        box = [value]
        if self.count > 1:
            with _contact():
                dist.broadcast_object_list(box, src=0)
        return box[0]

    @staticmethod
    def _received_from(rank: int) -> Iterator[Any]:
        while True:
            box = [None]
            with _contact():
                dist.recv_object_list(box, src=rank)
            if box[0] is None:
                return
            yield box[0]


@contextmanager
def join_processes() -> Iterator[Processes]:
    """Join the other processes if torchrun started this one."""
    if not dist.is_available() or not dist.is_torchelastic_launched():
        yield Processes()
        return
    with _contact():
        store, rank, size = next(dist.rendezvous("env://"))
        store = dist.PrefixStore(_name_attempt(store, rank, size), store)
        # Only finished rows travel, and they are on the host, so gloo serves GPUs as well.
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=PATIENCE)
    try:
        yield Processes(rank, size, int(os.environ["LOCAL_RANK"]))
    finally:
        dist.destroy_process_group()


def _name_attempt(store: "dist.Store", rank: int, size: int) -> str:
    """Agree on a prefix that no earlier attempt has used.

    torchrun keeps its store over a restart, so a quick process would dial the address of a slow
    one's dead forerunner, and hang. Its count of restarts is no prefix: machines differ in it.
    """
    fresh = uuid4().hex
    if rank > 0:
        store.set(f"faircal/asking/{rank}", fresh)
        attempt = store.get(fresh).decode()
        store.add(attempt, 1)
        return attempt
    while store.add(fresh, 0) < size - 1:
        for worker in range(1, size):
            store.set(store.get(f"faircal/asking/{worker}").decode(), fresh)
        time.sleep(0.05)
    return fresh


@contextmanager
def _contact() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise SetupError(
            f"lost contact with another process of this job; start it again to resume ({error})"
        ) from error
