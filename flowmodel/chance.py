"""Notes whether a run has used its seed, so that a run which has not is made only once."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

_noted: ContextVar[set[str] | None] = ContextVar("noted", default=None)


def drew(subject: str) -> None:
    """Note that the answer under way depends on the seed. Call it outside any cache that outlives a run.

    The hashes of a routing scheme, a transport's luck and random faults are known without this.
    """
    if (noted := _noted.get()) is not None:
        noted.add(subject)


@contextmanager
def drawing(subject: str, seed: int) -> Iterator[np.random.Generator]:
    """Give a generator to code that may or may not use it, and note the draw if it does."""
    generator = np.random.default_rng(seed)
    before = generator.bit_generator.state
    yield generator
    if generator.bit_generator.state != before:
        drew(subject)


@contextmanager
def noted_draws(passed_on: bool = False) -> Iterator[set[str]]:
    """Collect the subjects that are drawn in this block. A block around it sees them only if `passed_on`."""
    noted: set[str] = set()
    token = _noted.set(noted)
    try:
        yield noted
    finally:
        _noted.reset(token)
        for subject in noted if passed_on else ():
            drew(subject)
