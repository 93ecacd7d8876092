"""A bounded cache whose results keep the warnings that came with them."""

import hashlib
import threading
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import numpy as np
from cachetools import FIFOCache
from cachetools.keys import hashkey

from flowmodel.errors import collected_warnings, warn

T = TypeVar("T")


def fingerprint(*arrays: np.ndarray) -> bytes:
    """Return a digest of the arrays' shapes and contents, to serve as the key of a cache."""
    digest = hashlib.sha1(usedforsecurity=False)
    for array in arrays:
        digest.update(f"{array.shape}{array.dtype.str}".encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.digest()


class Memo(Generic[T]):
    """Keeps results until their weights pass `budget`, then forgets the oldest. It pickles empty.

    A result's warnings are given again with it, so that no run depends on those before. A result that is
    heavier than the budget is kept alone. Threads that race may each compute a result, which is the same.
    """

    def __init__(self, budget: int, weigh: Callable[[T], int] | None = None) -> None:
        self._budget, self._weigh = budget, weigh
        self._entries: FIFOCache[Hashable, tuple[T, list[str]]] = FIFOCache(
            budget, weigh and (lambda entry: min(weigh(entry[0]), budget))
        )
        self._writing = threading.Lock()  # reading a FIFOCache changes nothing, and so needs no lock

    def get(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return the result that is kept for the key, or else compute and keep it."""
        try:
            entry = self._entries[key]
        except KeyError:
            entry = None
        if entry is None:
            with collected_warnings() as warnings:
                entry = compute(), warnings
            with self._writing:  # a hashkey is hashed once, and equals the tuple that it was made from
                self._entries[hashkey(*key) if type(key) is tuple else key] = entry
        for message in entry[1]:
            warn(message)
        return entry[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return Memo, (self._budget, self._weigh)
