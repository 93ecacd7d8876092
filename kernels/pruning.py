"""Passes that cut a link-incidence matrix down: to sums of columns, and to the links that can bind."""

from typing import NamedTuple

import numpy as np

from flowmodel.kernels.dtypes import F64, U64
from flowmodel.kernels.jit import kernel
from flowmodel.kernels.reference import by_reference
from flowmodel.kernels.sharing import NONE, Indices

UNUSED, SEVERAL = 0, -1  # in `user`, which otherwise holds one more than a group's number
ROUNDING = 1 + 1e-13
LOOKS = 64  # at other links, for each link


@by_reference
class Compressed(NamedTuple):
    """A matrix by columns, or else by rows."""

    first: Indices
    place: Indices  # in the other dimension
    value: F64


@kernel
def column_max(m: Compressed, by_row: F64, shares: bool, enough: float, most: F64) -> None:
    """Find each column's greatest `by_row`, or with `shares` each entry over that. Stop at `enough`."""
    for j in range(len(most)):
        found = 0.0
        for e in range(np.uint32(m.first[j]), np.uint32(m.first[j + 1])):
            own = by_row[np.uint32(m.place[e])]
            own = m.value[e] / own if shares else own
            found = own if own > found else found
            if found >= enough:
                break
        most[j] = found


@kernel
def add_loads(m: Compressed, rate: F64, shares: bool, load: F64) -> None:
    """Add to each row's `load` what the columns put on it at those rates, or without `shares`, the rates."""
    for j in range(len(rate)):
        own = rate[j]
        for e in range(np.uint32(m.first[j]), np.uint32(m.first[j + 1])):
            load[np.uint32(m.place[e])] += m.value[e] * own if shares else own


@kernel
def mark_users(m: Compressed, group: Indices, user: Indices) -> None:
    """Note on each row which group's columns use it."""
    for j in range(len(group)):
        own = group[j] + 1
        for e in range(np.uint32(m.first[j]), np.uint32(m.first[j + 1])):
            row = np.uint32(m.place[e])
            user[row] = own if (user[row] == UNUSED) | (user[row] == own) else SEVERAL


@kernel
def find_sharers(m: Compressed, group: Indices, first: int, users: U64, met: U64) -> None:
    """Give each group the bits of the earlier users of its rows. The 64 groups from `first` on have a bit."""
    for j in range(len(group)):
        place, found = group[j] - first, met[group[j]]
        own = np.uint64(1) << np.uint64(place) if 0 <= place < 64 else np.uint64(0)
        for e in range(np.uint32(m.first[j]), np.uint32(m.first[j + 1])):
            row = np.uint32(m.place[e])
            found |= users[row]
            users[row] |= own
        met[group[j]] = found


@kernel
def keep_rows(m: Compressed, low: int, number: Indices, out: Compressed) -> None:
    """Copy the entries of the rows whose `number` is not NONE, under that number. It starts at row `low`.

    They follow the `out.first[0]` entries that are there already.
    """
    used, place = int(out.first[0]), m.place
    for j in range(len(m.first) - 1):
        for e in range(np.uint32(m.first[j]), np.uint32(m.first[j + 1])):
            at = np.uint32(place[e] - low & 0xFFFFFFFF)
            if at < len(number) and number[at] != NONE:
                out.place[np.uint32(used)], out.value[np.uint32(used)] = number[at], m.value[e]
                used += 1
        out.first[j + 1] = used


@kernel
def join_columns(
    m: Compressed, order: Indices, bounds: Indices, factor: F64, sums: F64, out: Compressed
) -> None:
    """Add up columns order[bounds[k]:bounds[k + 1]], each times its factor, as column k. `sums` are zeros."""
    used = out.first[0] = 0
    place, value, rows = m.place, m.value, out.place
    for k in range(len(bounds) - 1):
        for at in range(bounds[k], bounds[k + 1]):
            j = order[at]
            times = factor[j]
            for e in range(np.uint32(m.first[j]), np.uint32(m.first[j + 1])):
                row = np.uint32(place[e])
                before = sums[row]
                sums[row] = after = before + value[e] * times
                if before == 0.0 and after > 0.0:
                    rows[np.uint32(used)] = row
                    used += 1
        out.first[k + 1] = used
        for e in range(np.uint32(out.first[k]), np.uint32(used)):
            row = np.uint32(rows[e])
            out.value[e], sums[row] = sums[row], 0.0


@kernel
def drop_dominated(rows: Compressed, capacity: F64, links: Indices, heads: Indices, after: Indices) -> None:
    """Put NONE in `links` for each row that has the same columns as another, and no greater share of any.

    The links that are kept stand in a hash table of lists: `heads` starts as zeros, and counts from 1.
    """
    for row in range(len(links)):
        first, count, mark = rows.first[row], rows.first[row + 1] - rows.first[row], 0
        for e in range(first, first + count):
            mark = (mark * 1_000_003 + rows.place[np.uint32(e)] + 1) & 0xFFFFFFFF
        bucket = ((mark * 1_640_531_527) & 0xFFFFFFFF) * len(heads) >> 32
        previous, other, leader = NONE, heads[bucket] - 1, row
        for _ in range(LOOKS):
            if other == NONE:
                break
            start, ratio = rows.first[other], capacity[row] / capacity[other]
            below = above = rows.first[other + 1] - start == count
            for k in range(count):
                if not (below | above):
                    break
                mine, theirs = np.uint32(first + k), np.uint32(start + k)
                same, scaled = rows.place[mine] == rows.place[theirs], rows.value[theirs] * ratio
                below &= same & (rows.value[mine] <= scaled * ROUNDING)
                above &= same & (rows.value[mine] >= scaled)
            if not (below | above):
                previous, other = other, after[other] - 1
                continue
            if previous == NONE:
                heads[bucket] = after[other]
            else:
                after[previous] = after[other]
            if below:
                links[row], leader = NONE, other
                break
            links[other], other = NONE, after[other] - 1
        after[leader], heads[bucket] = heads[bucket], leader + 1
