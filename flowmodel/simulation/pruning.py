"""Cut a matrix down, by joining columns and by dropping the links that can never hold one back."""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import accumulate

import numpy as np
from scipy import sparse

from flowmodel.arrays import Bools, Floats, Ints
from flowmodel.kernels import pruning
from flowmodel.kernels.scratch import borrowed_zeros
from flowmodel.kernels.sharing import INDEX, NONE
from flowmodel.kernels.threads import ordered_map

_LINKS_AT_ONCE = 2**19
_MANY_COLUMNS = 2000  # among which few links have the same ones


def _arrays(matrix: sparse.csc_array | sparse.csr_array) -> pruning.Compressed:
    return pruning.Compressed(
        matrix.indptr.astype(INDEX, copy=False),
        matrix.indices.astype(INDEX, copy=False),
        matrix.data.astype(float, copy=False),
    )


def _matrix(arrays: pruning.Compressed, rows: int) -> sparse.csc_array:
    first, index, value = arrays
    return sparse.csc_array((value[: first[-1]], index[: first[-1]], first), (rows, len(first) - 1))


def column_max(matrix: sparse.csc_array, by_row: Floats, enough: float = np.inf) -> Floats:
    """Return the largest value among each column's rows, or 0. Any that is `enough` may stand for it."""
    most = np.empty(matrix.shape[1])
    pruning.column_max(_arrays(matrix), by_row, False, enough, most)
    return most


def fastest_rates(matrix: sparse.csc_array, capacity: Floats) -> Floats:
    """Return each column's rate if it had its links to itself."""
    slowness = np.empty(matrix.shape[1])
    pruning.column_max(_arrays(matrix), capacity, True, np.inf, slowness)
    with np.errstate(divide="ignore"):
        return 1 / slowness


def summed_loads(terms: Iterable[tuple[sparse.csc_array, Floats]], rows: int) -> Floats:
    """Return the sum of each matrix times its columns' rates, with no array for any one product."""
    load = np.zeros(rows)
    for matrix, rate in terms:
        pruning.add_loads(_arrays(matrix), np.array(rate, float), True, load)
    return load


def used_by_several(grouped: Iterable[tuple[sparse.csc_array, Ints]], rows: int) -> Bools:
    """Return, for each row, whether columns of different groups use it. Each matrix comes with its groups."""
    user = np.zeros(rows, INDEX)
    for matrix, group in grouped:
        pruning.mark_users(_arrays(matrix), group.astype(INDEX), user)
    several: Bools = user == pruning.SEVERAL
    return several


def sharing_rows(grouped: Iterable[tuple[sparse.csc_array, Ints]], count: int, rows: int) -> Bools:
    """Return, for each pair of so many groups, whether they share a row. A matrix comes with its groups."""
    lots = [(_arrays(matrix), group.astype(INDEX)) for matrix, group in grouped]
    met = np.zeros((-(-count // 64), count), "<u8")
    for word, own in enumerate(met):
        users = np.zeros(rows, np.uint64)
        for arrays, group in lots:
            pruning.find_sharers(arrays, group, 64 * word, users, own)
    earlier = np.unpackbits(met.T.copy().view(np.uint8), axis=1, count=count, bitorder="little").view(bool)
    shared: Bools = earlier | earlier.T
    return shared


def joined(matrix: sparse.csc_array, group: Ints, count: int, factor: Floats) -> sparse.csc_array:
    """Return a column for each of so many groups: the sum of its columns, each times its factor."""
    order = np.argsort(group, kind="stable").astype(INDEX)
    bounds = np.searchsorted(group[order], np.arange(count + 1)).astype(INDEX)
    rows, most = matrix.shape[0], min(matrix.nnz, count * matrix.shape[0]) + 1
    out = pruning.Compressed(np.empty(count + 1, INDEX), np.empty(most, INDEX), np.empty(most))
    with borrowed_zeros(rows) as sums:
        pruning.join_columns(_arrays(matrix), order, bounds, factor, sums, out)
    return _matrix(out, rows)


def side_by_side(matrices: Sequence[sparse.csc_array], rows: int | None = None) -> sparse.csc_array:
    """Return the matrices' columns as one matrix, in a tenth of the time that scipy takes for small ones."""
    if len(matrices) == 1 and rows in (None, matrices[0].shape[0]):
        return matrices[0]
    first = np.concatenate([[0], *(each.indptr[1:] - each.indptr[:-1] for each in matrices)]).cumsum(
        dtype=INDEX
    )
    data = np.concatenate([each.data for each in matrices])
    indices = np.concatenate([each.indices for each in matrices], dtype=INDEX)
    return sparse.csc_array((data, indices, first), (rows or matrices[0].shape[0], len(first) - 1))


def column_range(matrix: sparse.csc_array, start: int, end: int) -> sparse.csc_array:
    """Return those columns."""
    first = matrix.indptr[start : end + 1]
    entries = slice(first[0], first[-1])
    return sparse.csc_array(
        (matrix.data[entries], matrix.indices[entries], first - first[0]), (matrix.shape[0], end - start)
    )


def on_rows(matrices: Sequence[sparse.csc_array], rows: Ints) -> sparse.csc_array:
    """Return those rows of the matrices, side by side."""
    low, most = int(rows.min(initial=matrices[0].shape[0])), sum(each.nnz for each in matrices) + 1
    number = np.full(int(rows.max(initial=low)) + 1 - low, NONE, INDEX)
    number[rows - low] = np.arange(len(rows), dtype=INDEX)
    edges = [0, *accumulate(each.shape[1] for each in matrices)]
    out = pruning.Compressed(np.zeros(edges[-1] + 1, INDEX), np.empty(most, INDEX), np.empty(most))
    for matrix, edge in zip(matrices, edges, strict=False):
        pruning.keep_rows(_arrays(matrix), low, number, out._replace(first=out.first[edge:]))
    return _matrix(out, len(rows))


def on_binding_links(
    matrices: Sequence[sparse.csc_array], demand: Floats, capacity: Floats
) -> tuple[sparse.csc_array, Ints]:
    """Return the matrices side by side on only the links that may limit their columns, and those links.

    `demand` is the most that the columns could ask of each link. A link is left out if it has room for that,
    or if another has the same columns, and each of them takes at least as great a share of it.
    """
    runs = (slice(low, low + _LINKS_AT_ONCE) for low in range(0, len(demand) or 1, _LINKS_AT_ONCE))
    links = np.concatenate(
        [run.start + np.flatnonzero(~(demand[run] <= capacity[run] * pruning.ROUNDING)) for run in runs]
    )
    del demand
    if sum(each.shape[1] for each in matrices) < _MANY_COLUMNS:
        return _undominated(matrices, capacity, _thinned(matrices, capacity, links))
    alike = _share_their_columns(matrices, links)
    kept = _undominated(matrices, capacity, _thinned(matrices, capacity, links[alike]))[1]
    links = np.sort(np.concatenate([links[~alike], kept]))
    return on_rows(matrices, links), links


def _share_their_columns(matrices: Sequence[sparse.csc_array], links: Ints) -> Bools:
    """Tell, for each link, whether another may have the same columns. Only such links need comparing."""
    marks, random = np.zeros(matrices[0].shape[0]), np.random.default_rng(0)
    for matrix in matrices:
        pruning.add_loads(_arrays(matrix), random.random(matrix.shape[1]), False, marks)
    _, kind, count = np.unique(marks[links], return_inverse=True, return_counts=True)
    alike: Bools = count[kind] > 1
    return alike


def _thinned(matrices: Sequence[sparse.csc_array], capacity: Floats, links: Ints) -> Ints:
    """Of very many links, most are dropped for one of their neighbours, and that can be done on threads."""
    if len(links) <= _LINKS_AT_ONCE:
        return links
    lots = np.array_split(links, 2 * (len(links) // (2 * _LINKS_AT_ONCE) + 1))
    return np.concatenate([kept for _, kept in ordered_map(partial(_undominated, matrices, capacity), lots)])


def _undominated(
    matrices: Sequence[sparse.csc_array], capacity: Floats, links: Ints
) -> tuple[sparse.csc_array, Ints]:
    matrix, capacity = on_rows(matrices, links), capacity[links]
    if not capacity.all():
        return matrix, links
    heads, after, dropped = np.zeros((3, len(links) + 1), INDEX)
    pruning.drop_dominated(_arrays(matrix.tocsr()), capacity, dropped[:-1], heads, after)
    kept = np.flatnonzero(dropped[:-1] != NONE)
    return on_rows([matrix], kept), links[kept]
