"""Transfers whose columns stay in the engine between their starts, so that compiled code can send them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from flowmodel.arrays import Floats, Ints
from flowmodel.engine import Engine
from flowmodel.kernels import execute as loop
from flowmodel.kernels.columns import InputColumns
from flowmodel.kernels.schedule import STREAMS
from flowmodel.kernels.sharing import INDEX, NONE, PARKED, Indices, Records
from flowmodel.simulation.active import Left
from flowmodel.simulation.pruning import side_by_side
from flowmodel.simulation.transfer import Transfer, link_numbers


class Parked(NamedTuple):
    """A transfer that one lane sends, by the numbers of `kernels/execute.py`."""

    transfer: Transfer
    sending: int
    lane: int
    weight: float
    each_step: float  # how often it is sent


class ParkedTransfers(NamedTuple):
    """All the transfers of a job that has a simulator to itself, in the records of `kernels/execute.py`.

    The simulator's links have that `capacity`. Each flow is one of the matrix's columns, with its own terms.
    """

    matrix: sparse.csc_array
    capacity: Floats
    weight: Floats  # of each column,
    lane: Indices  # and its lane
    column: Ints  # of each flow
    size: Floats
    limit: Floats
    sendings: Records
    phases: Records
    footprints: Records
    rivals: Indices


def park_all(state: loop.Programs, engine: Engine, own: ParkedTransfers, weights: Floats) -> loop.Programs:
    """Put a lone job's flows in its empty engine, and return the state. `weights` has each stream's."""
    weight = own.weight * weights[own.lane % STREAMS]
    matrix, zeros, count = own.matrix, np.zeros(len(weight)), len(own.column)
    columns = InputColumns(matrix.indptr, matrix.indices, matrix.data, zeros, zeros, weight, zeros)
    engine._add(columns, own.column.astype(INDEX), int(np.diff(matrix.indptr)[own.column].sum()))
    engine.state.progress["total"][:count] = own.size / weight[own.column]
    engine.state.terms["limit"][:count] = own.limit
    loop.park(engine.state, 0)
    lanes = own.lane[own.column]
    return state._replace(phases=own.phases, owner=lanes, footprints=own.footprints, rivals=own.rivals)


def park(state: loop.Programs, engine: Engine, old: Sequence[Parked], new: Sequence[Parked]) -> loop.Programs:
    """Put the new transfers' columns in the engine, and return the state in which their lanes start them."""
    footprints = dict[tuple[int, int], int]()
    own = [footprints.setdefault((each.lane, each.transfer.links), len(footprints)) for each in (*old, *new)]
    phases = [phase for each in new for phase in each.transfer.phases]
    lengths, counts = [len(each.transfer.phases) for each in new], [len(phase.size) for phase in phases]
    size, weight, limit = (
        np.concatenate([getattr(phase, name) for phase in phases]) for name in ("size", "weight", "limit")
    )
    whose = np.repeat(np.repeat(np.arange(len(new)), lengths), counts)
    weight *= np.array([each.weight for each in new])[whose]
    matrix = side_by_side([phase.matrix for phase in phases], engine.rows)
    first = int(engine.add(matrix, size, None, weight, limit)[0])
    loop.park(engine.state, first)
    table = np.zeros(len(phases), loop.PHASE)
    table["last"] = first + np.cumsum(counts)
    table["first"] = table["last"] - counts
    table["seconds"] = [phase.longest_s for phase in phases]
    table["footprint"] = np.repeat(own[len(old) :], lengths)
    numbers, last = [each.sending for each in new], len(state.phases) + np.cumsum(lengths)
    state.sendings["first"][numbers], state.sendings["last"][numbers] = last - lengths, last
    state.sendings["delay"][numbers] = [each.transfer.delay_s for each in new]
    lanes = np.array([each.lane for each in new], INDEX)[whose]
    records, rivals = _rivals(list(footprints))
    return state._replace(
        phases=np.concatenate([state.phases, table], dtype=loop.PHASE),
        owner=np.concatenate([state.owner, np.full(first - len(state.owner), NONE, INDEX), lanes]),
        footprints=records,
        rivals=rivals,
    )


def left_to_send(state: loop.Programs, engine: Engine, parked: Parked) -> Left | None:
    """Return what is left of a transfer that is in the engine, or None if it is not under way."""
    lane, sending, phases = state.lanes[parked.lane], state.sendings[parked.sending], parked.transfer.phases
    present = int(lane["phase"]) - 1
    if lane["footprint"] == NONE or not sending["first"] <= present < sending["last"]:
        return None
    index = present - sending["first"]
    columns = np.arange(state.phases[present]["first"], state.phases[present]["last"])
    left = [np.full(len(phase.size), float(at > index)) for at, phase in enumerate(phases)]
    share = engine.remaining(columns) / np.maximum(phases[index].size, 1e-300)
    left[index] = np.maximum(share, 1e-300) * (engine.state.flows["phase"][columns] != PARKED)
    return left


def _rivals(footprints: list[tuple[int, int]]) -> tuple[Records, Indices]:
    """Given lanes with their links, return their records, and each one's rivals on other lanes in turn."""
    lane = np.array([lane for lane, _ in footprints])
    links = [link_numbers(bits).astype(INDEX) for _, bits in footprints]
    first = np.cumsum([0, *map(len, links)], dtype=INDEX)
    uses = sparse.csr_array((np.ones(first[-1], bool), np.concatenate(links), first))
    shared = uses @ uses.T
    return footprint_tables(lane, np.repeat(np.arange(len(lane)), np.diff(shared.indptr)), shared.indices)


def footprint_tables(lane: Ints, own: Ints, other: Ints) -> tuple[Records, Indices]:
    """Return the footprints' records and rivals, from their lanes and the sorted pairs that share a link."""
    apart = lane[other] != lane[own]
    table, bounds = np.zeros(len(lane), loop.FOOTPRINT), np.searchsorted(own[apart], np.arange(len(lane) + 1))
    table["lane"], table["first"], table["last"] = lane, bounds[:-1], bounds[1:]
    return table, other[apart].astype(INDEX)
