"""One pool of threads for kernels, which release the GIL.

Callers cut their work into tasks by the input alone, each of about 0.2 s at most, and combine the
results in order. Then answers do not depend on the number of threads, and Ctrl-C is heard promptly.
"""

import itertools
import os
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from functools import partial
from operator import call
from typing import TypeVar

Task = TypeVar("Task")
Result = TypeVar("Result")

MAX_DEFAULT_THREADS = 16  # each running task holds its own scratch arrays

_pools: dict[int, ThreadPoolExecutor] = {}
_this_thread = threading.local()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pools.clear)  # a child has none of its parent's threads


def thread_count() -> int:
    """Return FLOWMODEL_THREADS, or else the number of cores that this process may use."""
    given = os.environ.get("FLOWMODEL_THREADS", "").strip()
    if given.isdecimal() and int(given) > 0:
        return int(given)
    if given:  # not worth ending a run for, since the count changes no answer
        warning = f"FLOWMODEL_THREADS is {given!r}, so every core is used. Give a whole number from 1 up."
        warnings.warn(warning, RuntimeWarning, stacklevel=1)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, MAX_DEFAULT_THREADS)


def stop_if_abandoned() -> None:
    """End a long task after Ctrl-C or another task's failure. Call it between slices of work."""
    abandoned = getattr(_this_thread, "abandoned", None)
    if abandoned is not None and abandoned.is_set():
        raise CancelledError


def _run(function: Callable[[Task], Result], task: Task, abandoned: threading.Event) -> Result:
    _this_thread.abandoned = abandoned
    return function(task)


def _awaited(future: Future[Result]) -> Result:
    # A signal that arrives just before a wait begins does not end it, so no wait is long.
    while not future.done():
        wait([future], timeout=0.2)
    return future.result()


def _pool(threads: int) -> ThreadPoolExecutor:
    # An executor starts no thread until it is used, so the loser of a race here costs nothing.
    return _pools.get(threads) or _pools.setdefault(threads, ThreadPoolExecutor(threads, "flowmodel"))


def begun(function: Callable[[], Result], worth_a_thread: bool) -> Callable[[], Result]:
    """Start a function on the pool, and return one that waits for its result. Or else leave it to that."""
    if not worth_a_thread or thread_count() == 1 or hasattr(_this_thread, "abandoned"):
        return function
    return partial(_awaited, _pool(thread_count()).submit(_run, call, function, threading.Event()))


def map_if(worth_threads: bool, function: Callable[[Task], Result], tasks: Iterable[Task]) -> list[Result]:
    """Return the function of each task, from the pool only if they are large enough to gain by it."""
    return list((ordered_map if worth_threads else map)(function, tasks))


def ordered_map(function: Callable[[Task], Result], tasks: Iterable[Task]) -> Iterator[Result]:
    """`map` on the pool: lazy, in order, and with at most two tasks a thread under way.

    It runs inline for a single task or thread, and inside another task, which could otherwise deadlock.
    """
    remaining = iter(tasks)
    first = list(itertools.islice(remaining, 2))
    everything = itertools.chain(first, remaining)
    threads = thread_count() if len(first) > 1 else 1
    if threads == 1 or hasattr(_this_thread, "abandoned"):
        yield from map(function, everything)
        return
    pending: deque[Future[Result]] = deque()
    abandoned = threading.Event()
    try:
        for task in everything:
            pending.append(_pool(threads).submit(_run, function, task, abandoned))
            if len(pending) >= 2 * threads:
                yield _awaited(pending.popleft())
        while pending:
            yield _awaited(pending.popleft())
    finally:
        abandoned.set()
        wait([future for future in pending if not future.cancel()])
