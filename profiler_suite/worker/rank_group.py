"""A worker's view of the other ranks of its job: joining them, and agreeing with them."""

import datetime
import os
import pickle
import socket
import sys
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from profiler_suite.errors import ConfigError
from profiler_suite.measure.protocol import LOOPBACK, RankPlace

T = TypeVar("T")

NEVER = datetime.timedelta(days=7)  # the command stops a rank that hangs, and names it
MEETING_TIMEOUT = datetime.timedelta(minutes=5)
ALONE = RankPlace()


class RankGroup:
    """The ranks that step together. They talk through a store, so that no trace shows that as a collective."""

    def __init__(self, place: RankPlace = ALONE, store: Any = None) -> None:
        self.place = place
        self._store = store
        self._exchanges = 0

    def exchange(self, value: T) -> list[T]:
        """Wait for every rank to call this, and return all their values."""
        if self._store is None:
            return [value]
        self._exchanges += 1
        self._store.delete_key(f"{self._exchanges - 2}/{self.place.rank}")  # all have read it
        keys = [f"{self._exchanges}/{rank}" for rank in range(self.place.ranks)]
        self._store.set(keys[self.place.rank], pickle.dumps(value))
        return [pickle.loads(item) for item in self._store.multi_get(keys)]

    def progress(self) -> tuple[int, ...]:
        """Count what this rank has begun with the others: exchanges, and then collectives."""
        if self._store is None:
            return ()
        # The name is private. Without it, the ranks that wait for one that hangs are named with it.
        return self._exchanges, getattr(dist.group.WORLD, "_get_sequence_number_for_group", int)()


def open_store(is_one_machine: bool) -> dist.TCPStore:
    """Open the store at which ranks meet. Given no socket, torch would listen on every address."""
    if not dist.is_available():
        raise ConfigError("ranks: this torch was built without torch.distributed; install one that has it")
    server = socket.create_server((LOOPBACK if is_one_machine else "", 0))
    port = server.getsockname()[1]
    return dist.TCPStore(
        LOOPBACK, port, is_master=True, timeout=NEVER, wait_for_workers=False, master_listen_fd=server.detach()
    )


def announce(place: RankPlace) -> None:
    """Set the variables in which an optimizer may look for its rank."""
    figures = place.rank, place.ranks, place.local_rank, place.local_ranks
    os.environ.update(zip(("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"), map(str, figures), strict=True))


def join(place: RankPlace, port: int, device: torch.device) -> RankGroup:
    """Make this process a rank of torch's default process group."""
    announce(place)
    if place.is_one_machine:
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ[name] = "lo" if sys.platform == "linux" else "lo0"
    store = dist.TCPStore(place.host, port, timeout=MEETING_TIMEOUT)
    store.set_timeout(NEVER)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, None, NEVER, place.ranks, place.rank, dist.PrefixStore("torch", store))
    return RankGroup(place, dist.PrefixStore("profsuite", store))


def pretend(place: RankPlace) -> None:
    """Make this process play one rank of many, in a group whose collectives return at once and move nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    announce(place)
    dist.init_process_group("fake", rank=place.rank, world_size=place.ranks, store=FakeStore())


def broadcast_over_torchrun(message: bytes) -> bytes:
    """Return rank 0's message, in a child of each process that torchrun started."""
    store, rank, ranks = next(dist.rendezvous("env://", timeout=MEETING_TIMEOUT))
    shared: Any = dist.PrefixStore(f"profsuite/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
    if rank == 0:
        shared.set("message", message)
    message = shared.get("message")
    shared.set(f"read/{rank}", b"")
    if rank == 0:  # the store may be in this process
        shared.wait([f"read/{other}" for other in range(ranks)])
    return bytes(message)
