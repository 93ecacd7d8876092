"""The kernels that add, join and cut sparse matrices, against dense arithmetic."""

import numpy as np
import pytest
from scipy import sparse

from flowmodel.engine.solve import steady_times
from flowmodel.simulation import pruning

LINKS, COLUMNS, GROUPS = 9, 7, 3


@pytest.fixture(params=range(12))
def rng(request):
    return np.random.default_rng(request.param)


def drawn(rng):
    """From an empty matrix to a full one, dense and compressed."""
    dense = rng.integers(1, 4, (LINKS, COLUMNS)) * (
        rng.random((LINKS, COLUMNS)) < rng.choice([0, 0.2, 0.5, 1])
    )
    return dense.astype(float), sparse.csc_array(dense.astype(float))


def test_sums_of_columns(rng):
    dense, matrix = drawn(rng)
    factor, group = rng.integers(0, 3, COLUMNS).astype(float), rng.integers(0, GROUPS, COLUMNS)
    found, expected = pruning.joined(matrix, group, GROUPS, factor), (dense * factor) @ np.eye(GROUPS)[group]
    np.testing.assert_array_equal(found.toarray(), expected)
    assert found.nnz == np.count_nonzero(expected)


def test_chosen_rows_and_shared_rows(rng):
    (dense, matrix), group = drawn(rng), rng.integers(0, GROUPS, COLUMNS)
    rows = rng.permutation(LINKS)[: rng.integers(LINKS + 1)]
    np.testing.assert_array_equal(pruning.on_rows([matrix] * 2, rows).toarray(), np.tile(dense[rows], 2))
    loads = pruning.summed_loads([(matrix, group), (matrix, np.ones(COLUMNS))], LINKS)
    np.testing.assert_array_equal(loads, dense @ (group + 1))
    several = [len(set(group[row > 0])) > 1 for row in dense]
    assert pruning.used_by_several([(matrix, group)], LINKS).tolist() == several


def test_each_columns_largest_value_and_fastest_rate(rng):
    (dense, matrix), values = drawn(rng), rng.uniform(1, 9, LINKS)
    np.testing.assert_array_equal(pruning.column_max(matrix, values), ((dense.T > 0) * values).max(axis=1))
    np.testing.assert_allclose(1 / pruning.fastest_rates(matrix, values), (dense.T / values).max(axis=1))


def test_each_columns_fullest_link_of_each_kind(rng):
    (dense, matrix), capacity, size = drawn(rng), rng.uniform(1, 9, LINKS), rng.uniform(1, 9, COLUMNS)
    part, kind, found = rng.integers(0, 2, COLUMNS), rng.integers(0, 3, LINKS), np.zeros((COLUMNS, 3))
    steady_times(matrix, capacity, size, np.ones(COLUMNS), np.full(COLUMNS, np.inf), part, (kind, found))
    for column, own in enumerate(part):
        busy = dense @ (size * (part == own)) / capacity * (dense[:, column] > 0)
        assert found[column] == pytest.approx([busy[kind == each].max(initial=0) for each in range(3)])
