"""Scratch arrays that the tasks of one thread share, since fresh memory costs more than most kernels."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import numpy as np

from flowmodel.kernels.dtypes import F64

T = TypeVar("T")

_spare: list[F64] = []


def per_thread(make: Callable[[], T]) -> Callable[[], T]:
    """Return a function that gives each thread its own result of `make`, for as long as it is kept."""
    own = threading.local()

    def get() -> T:
        if not hasattr(own, "value"):
            own.value = make()
        value: T = own.value
        return value

    return get


@contextmanager
def borrowed_zeros(count: int) -> Iterator[F64]:
    """Lend so many zeros to a block, which must leave them as zeros unless it raises an exception."""
    try:
        zeros = _spare.pop()
    except IndexError:
        zeros = np.zeros(count)
    if len(zeros) < count:
        zeros = np.zeros(count)
    yield zeros[:count]
    _spare.append(zeros)


def release_zeros() -> None:
    """Free the arrays that wait to be borrowed, so that their memory can serve other work."""
    _spare.clear()
