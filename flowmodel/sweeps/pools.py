"""Where points can run: in local processes, on a user's executor, or on a Dask cluster.

A pool has lanes, each of which holds one task at a time.
"""

import gc
import logging
import os
import signal
import threading
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any

from flowmodel.errors import FlowmodelError, InputError, warn
from flowmodel.kernels.threads import thread_count
from flowmodel.spec import Count, Spec, parse

CONNECT_S = 5
MAX_WORKERS_A_CORE = 4
_RECOUNT_S = 2.0


class Pool(ABC):
    """Workers, each of which is a lane for one task at a time."""

    shares_files = False  # whether the workers are sure to see this process's files

    @abstractmethod
    def lanes(self) -> int: ...

    @abstractmethod
    def submit(self, lane: int, function: Callable[..., Any], *arguments: object) -> Future[Any]: ...

    def recovers(self, lane: int, error: BaseException) -> bool:
        """Whether the error is the death of the lane's worker, and the lane is ready for more."""
        return False

    def close(self) -> None:  # noqa: B027 - what a user lent is theirs to close
        """Stop whatever this pool started."""


class LocalPool(Pool):
    """A process a lane, so that one's death leaves the others' work whole.

    loky starts them afresh, as spawn does, but without running the user's script again.
    """

    shares_files = True

    def __init__(self, workers: int) -> None:
        most = MAX_WORKERS_A_CORE * (os.cpu_count() or 1)
        if workers > most:
            warn(f"{workers:,} workers would crowd this machine's {os.cpu_count()} cores. Using {most}.")
        self._workers = min(workers, most)
        self._executors: dict[int, Any] = {}

    def lanes(self) -> int:
        return self._workers

    def submit(self, lane: int, function: Callable[..., Any], *arguments: object) -> Future[Any]:
        import loky

        if lane not in self._executors:
            threads = str(max(1, thread_count() // self._workers))
            limits = dict.fromkeys(("FLOWMODEL_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), threads)
            limits["LOKY_MAX_MEMORY_LEAK_SIZE"] = (
                "1e18"  # or loky takes a worker's solved patterns for a leak
            )
            self._executors[lane] = loky.ProcessPoolExecutor(
                1, initializer=_serve, initargs=(os.getpid(),), env=limits
            )
        try:
            future: Future[Any] = self._executors[lane].submit(function, *arguments)
        except loky.BrokenProcessPool as error:  # it died between two tasks
            future = Future()
            future.set_exception(error)
        return future

    def recovers(self, lane: int, error: BaseException) -> bool:
        import loky

        if died := isinstance(error, loky.BrokenProcessPool):
            self._executors.pop(lane).shutdown(wait=False)
        return died

    def close(self) -> None:
        for executor in self._executors.values():
            executor.shutdown(kill_workers=True)


def _serve(parent: int) -> None:
    """Leave Ctrl-C to the parent, and never outlive it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.set_threshold(200_000)  # as the command line does, for the same reason

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.25)
        os._exit(1)

    if os.name == "posix":
        threading.Thread(target=watch, daemon=True).start()


class LentPool(Pool):
    def __init__(self, executor: Executor, workers: int | None) -> None:
        self._executor = executor
        # Executors have no public size. The standard ones, loky's and mpi4py's keep it under these names.
        size = getattr(executor, "_max_workers", None) or getattr(executor, "num_workers", None)
        self._workers: int = workers or size or os.cpu_count() or 1

    def lanes(self) -> int:
        return self._workers

    def submit(self, lane: int, function: Callable[..., Any], *arguments: object) -> Future[Any]:
        return self._executor.submit(function, *arguments)


class DaskPool(Pool):
    """A lane for each of the cluster's threads, counted again as workers come and go."""

    def __init__(self, client: Any, owned: bool = False) -> None:
        self._client, self._owned = client, owned
        self._executor = client.get_executor(pure=False)
        self._threads, self._counted = -1, -_RECOUNT_S

    def lanes(self) -> int:
        if time.monotonic() > self._counted + _RECOUNT_S:
            try:
                threads = sum(self._client.nthreads().values())
            except (OSError, AttributeError):  # a closed client has None for its scheduler
                raise _lost_scheduler() from None
            if threads == 0 and self._threads != 0:
                warn("The Dask scheduler has no workers. Waiting for one: `dask worker ADDRESS` starts it.")
            self._threads, self._counted = threads, time.monotonic()
        return max(1, self._threads)

    def submit(self, lane: int, function: Callable[..., Any], *arguments: object) -> Future[Any]:
        if self._client.status != "running":
            raise _lost_scheduler()
        future: Future[Any] = self._executor.submit(
            _once, f"flowmodel-{uuid.uuid4().hex}", function, *arguments
        )
        return future

    def recovers(self, lane: int, error: BaseException) -> bool:
        from distributed import KilledWorker

        if self._client.status != "running":
            raise _lost_scheduler() from None
        return isinstance(error, KilledWorker | _RepeatedError)

    def close(self) -> None:
        if self._owned:
            self._client.close(timeout=CONNECT_S)


class _RepeatedError(Exception):
    """A task was begun before, by a worker that has died."""


def _once(name: str, function: Callable[..., Any], *arguments: object) -> Any:
    """Dask would hand a task that kills its worker to three more, so the scheduler notes those under way."""
    from distributed import Event

    begun: Any = Event(name)  # type: ignore[no-untyped-call]
    try:
        if begun.is_set():
            raise _RepeatedError
        begun.set()
        return function(*arguments)
    finally:
        begun.clear()


def _lost_scheduler() -> FlowmodelError:
    return FlowmodelError("The connection to the Dask scheduler was lost. Start it again.")


def _connect(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError:
        raise InputError("A scheduler needs Dask. Install it with: pip install 'flowmodel[dask]'") from None
    if not isinstance(address, str) or not address.strip():  # Dask would start a cluster of its own
        raise InputError("The scheduler's address is empty. Give one such as tcp://HOST:8786.")
    logging.getLogger("distributed.client").setLevel(logging.CRITICAL)  # we say what happened, and once
    try:
        return Client(address, timeout=CONNECT_S, set_as_default=False)  # type: ignore[no-untyped-call]
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise InputError(
            f"No Dask scheduler answers at {address}: {str(error).rstrip('.')}. "
            "Check the address that `dask scheduler` printed, such as tcp://HOST:8786."
        ) from None


class _Workers(Spec):
    workers: Count


def open_pool(workers: object = None, executor: Any = None, scheduler: str | None = None) -> Pool | None:
    """Return the pool of workers that the arguments ask for, or None to run the points in this process."""
    count = None if workers is None else parse(_Workers, {"workers": workers}, "").workers
    if scheduler is not None and executor is not None:
        raise InputError("Give a scheduler or an executor, not both.")
    if count and (scheduler is not None or hasattr(executor, "get_executor")):
        raise InputError("A Dask cluster has its own workers. Give the cluster or workers, not both.")
    if scheduler is not None:
        return DaskPool(_connect(scheduler), owned=True)
    if hasattr(executor, "get_executor"):
        return DaskPool(executor)
    if executor is not None:
        if not hasattr(executor, "submit"):
            raise InputError(
                f"executor must be a concurrent.futures executor or a Dask client, not {executor!r:.60}."
            )
        return LentPool(executor, count)
    return LocalPool(count) if count and count > 1 else None
