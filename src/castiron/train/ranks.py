"""The processes of a data-parallel run, as torchrun starts them. Only they import PyTorch."""

import contextlib
import os
import sys
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from importlib.util import find_spec
from typing import Any

import numpy as np

from castiron.errors import CastironError
from castiron.ir.dtypes import Array

SILENCE_SECONDS = 30  # Then a rank counts as lost.
_LONGEST_WAIT = timedelta(days=7)  # For a rank that is alive, but busy with its data or a checkpoint.
_BEAT_SECONDS, _POLL_SECONDS = 0.5, 0.0005


class RankLost(CastironError):
    def __init__(self) -> None:
        super().__init__(
            "Another rank has stopped, or cannot be reached; its own log may say why. "
            "Start all ranks again with --resume."
        )


class Ranks:
    """One alone."""

    index, count, on_this_host = 0, 1, 1

    @property
    def leads(self) -> bool:
        return self.index == 0

    def start_sum(self, values: Array) -> Callable[[], None]:
        """Add up the ranks' values in place. Gives a call that waits for that."""
        return lambda: None

    def sum(self, *numbers: float) -> list[float]:
        values = np.array(numbers, np.float64)
        self.start_sum(values)()
        return list(map(float, values))

    def agree(self, facts: Mapping[str, object]) -> None:
        """Raise unless every rank has the same."""

    def share(self, sizes: Sequence[int]) -> list[int]:
        """Which of these pieces of work are this rank's. The largest goes first, each to whoever has the least."""
        loads, own = [0] * self.count, []
        for piece in sorted(range(len(sizes)), key=lambda piece: -sizes[piece]):
            rank = loads.index(min(loads))
            loads[rank] += sizes[piece]
            own += [piece] * (rank == self.index)
        return sorted(own)


class _Gloo(Ranks):
    """A step can take any time, so a thread of its own tells the slow from the dead."""

    def __init__(self) -> None:
        import torch.distributed

        self._torch, self._distributed = torch, torch.distributed
        try:
            torch.distributed.init_process_group("gloo", timeout=_LONGEST_WAIT)
            self._pulse = torch.distributed.new_group(timeout=timedelta(seconds=SILENCE_SECONDS))
        except (RuntimeError, ValueError) as error:
            raise CastironError(
                f"The ranks cannot reach each other ({error!s:.200}). Check --master-addr and GLOO_SOCKET_IFNAME."
            ) from error
        self.index, self.count = torch.distributed.get_rank(), torch.distributed.get_world_size()
        self.on_this_host = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self._leaving, self._lost = threading.Event(), False
        self._heart = threading.Thread(target=self._beat, daemon=True)
        self._heart.start()

    def _beat(self) -> None:
        leavers = self._torch.zeros(1)
        try:
            while not leavers:
                leavers[0] = self._leaving.wait(_BEAT_SECONDS)
                self._distributed.all_reduce(leavers, group=self._pulse)
        except RuntimeError:
            self._lost = True

    def leave(self) -> None:
        self._leaving.set()
        self._heart.join()
        self._distributed.destroy_process_group()

    def start_sum(self, values: Array) -> Callable[[], None]:
        work: Any = self._distributed.all_reduce(self._torch.from_numpy(values), async_op=True)

        def wait() -> None:
            while not work.is_completed():
                if self._lost:
                    raise RankLost
                time.sleep(_POLL_SECONDS)
            try:
                work.wait()
            except RuntimeError as error:
                raise RankLost from error

        return wait

    def agree(self, facts: Mapping[str, object]) -> None:
        digests = np.zeros((self.count, len(facts)), np.int64)
        digests[self.index] = [zlib.crc32(repr(fact).encode()) for fact in facts.values()]
        self.start_sum(digests)()
        for rank, subject in np.argwhere(digests != digests[0]):
            raise CastironError(f"Ranks 0 and {rank} differ in {list(facts)[subject]}.")


@contextlib.contextmanager
def joined() -> Iterator[Ranks]:
    """Those that the environment names."""
    if os.environ.get("WORLD_SIZE", "1") == "1" or "RANK" not in os.environ:
        yield Ranks()
        return
    if not find_spec("torch"):
        raise CastironError("WORLD_SIZE asks for several ranks, which need PyTorch. Install it, or unset that.")
    ranks = _Gloo()
    try:
        yield ranks
    except CastironError as error:  # Gloo would wait at exit for work that can never end.
        print(f"Error on rank {ranks.index}: {error}", file=sys.stderr, flush=True)
        os._exit(1)
    finally:
        ranks.leave()
