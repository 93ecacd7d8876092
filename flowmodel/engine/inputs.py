"""Checks that turn what callers pass into the plain arrays that the kernels take."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

from flowmodel.arrays import Floats
from flowmodel.errors import InputError
from flowmodel.kernels.sharing import Indices

Matrix = sparse.sparray | sparse.spmatrix | ArrayLike
MAX_ENTRIES = 2**31 - 2**20  # the kernels index with 32 bits


class Incidence(NamedTuple):
    """A checked matrix, by columns."""

    first: Indices
    row: Indices
    share: Floats
    rows: int
    columns: int


class ValidRange(NamedTuple):
    """The values that an argument may take, both ends included."""

    least: float
    most: float
    wanted: str


_LARGEST = float(np.finfo(float).max)
RANGES = {
    "capacity": ValidRange(0.0, np.inf, "a rate in bytes per second, zero or more"),
    "limit": ValidRange(0.0, np.inf, "a rate in bytes per second, zero or more (inf for no limit)"),
    "weight": ValidRange(1e-100, 1e100, "a positive, finite number (from 1e-100 to 1e100)"),
    "size": ValidRange(0.0, _LARGEST, "a finite number of bytes, zero or more"),
    "start": ValidRange(0.0, _LARGEST, "a finite time in seconds, zero or more"),
}


def plain(array: NDArray[Any], dtype: type[np.generic]) -> NDArray[Any]:
    """The one array type that the kernels are compiled for: contiguous, aligned and writable."""
    if array.dtype == dtype and array.flags.carray:
        return array
    return np.array(array, dtype, order="C")


def _numbers(name: str, given: object) -> NDArray[Any]:
    if np.ma.is_masked(given):
        raise InputError(f"{name} has masked entries. Fill them in, or leave them out.")
    try:
        array = np.asarray(given)
        if array.dtype.kind == "O":
            array = array.astype(float)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{name} is not an array of numbers ({error}). Give plain numbers.") from None
    if array.dtype.kind not in "fiub":
        raise InputError(
            f"{name} holds values of type {array.dtype}. Give plain real numbers, "
            "in bytes, seconds and bytes per second."
        )
    return array


def _first_outside(values: Floats, least: float, most: float) -> int | None:
    if not values.size or (values.min() >= least and (most == np.inf or values.max() <= most)):
        return None
    return int(np.argmin((values >= least) & (values <= most)))


def vector(name: str, given: ArrayLike, count: int, each: str, allowed: ValidRange | None = None) -> Floats:
    """One checked value for each link or column. A single number stands for all of them."""
    least, most, wanted = allowed or RANGES[name]
    values = _numbers(name, given)
    if not values.ndim:
        if not least <= float(values) <= most:
            raise InputError(f"{name} is {float(values):g}. It must be {wanted}.")
        return np.full(count, float(values))
    if values.shape != (count,):
        found = f"{len(values)} values" if values.ndim == 1 else f"shape {values.shape}"
        raise InputError(
            f"{name} has {found}, but needs {count}: one for each {each}. "
            "The incidence matrix has a row for each link and a column for each flow."
        )
    values = plain(values, np.float64)
    if (bad := _first_outside(values, least, most)) is not None:
        raise InputError(f"{name}[{bad}] is {values[bad]:g}. It must be {wanted}.")
    return values


def optional(name: str, given: ArrayLike | None, count: int, default: float) -> Floats:
    return np.full(count, default) if given is None else vector(name, given, count, "flow")


def checked_matrix(incidence: Matrix) -> Incidence:
    """Check a sparse or dense matrix of links by columns. The caller's matrix is never changed."""
    is_sparse = type(incidence) is sparse.csc_array or bool(sparse.issparse(incidence))  # the latter is slow
    given: Any = incidence if is_sparse else _numbers("incidence", incidence)
    if given.ndim != 2:
        raise InputError(
            f"incidence has shape {given.shape}. Give a matrix with a row for each link "
            "and a column for each flow, such as fabric.incidence(src, dst) returns."
        )
    if given.dtype.kind not in "fiub":
        raise InputError(f"incidence holds values of type {given.dtype}. Give real numbers.")
    if is_sparse and max(*given.shape, given.size) > MAX_ENTRIES:
        raise InputError(
            f"incidence has shape {given.shape} and {given.size:,} entries, but the engine takes at most "
            f"{MAX_ENTRIES:,} rows, columns or entries. Merge flows that advance together into one column."
        )
    matrix = given if getattr(given, "format", "") == "csc" else sparse.csc_array(given.astype(float))
    first = plain(matrix.indptr, np.int32)
    link, share = plain(matrix.indices[: first[-1]], np.int32), plain(matrix.data[: first[-1]], np.float64)
    if (bad := _first_outside(share, 0.0, _LARGEST)) is not None:
        column = np.searchsorted(first, bad, side="right") - 1
        raise InputError(
            f"incidence[{link[bad]}, {column}] is {share[bad]:g}. An entry is the bytes that a link "
            "carries for each byte of a flow, so it must be finite and zero or more."
        )
    links = matrix.shape[0]
    # scipy does not check the arrays that a matrix is built from, and the kernels check no bounds.
    if (link.size and link.view(np.uint32).max() >= links) or (first[1:] < first[:-1]).any():
        raise InputError(
            f"incidence is malformed: its indices must be from 0 to {links - 1}, and its indptr must not "
            "fall. Build it again, and test it with its check_format() method."
        )
    return Incidence(first, link, share, *matrix.shape)


def numbers_below(name: str, given: ArrayLike, count: int) -> Indices:
    """Checked numbers of links or columns, as a flat array."""
    values = np.ravel(given)
    if values.size and values.dtype.kind not in "iu":
        raise InputError(f"{name} holds values of type {values.dtype}. Give whole numbers, counted from 0.")
    if values.size and not 0 <= values.min() <= values.max() < count:
        bad = values[(values < 0) | (values >= count)][0]
        raise InputError(f"{name} names {bad}, but the engine has {count} {name}, counted from 0.")
    return values.astype(np.int32)
