"""Transfers whose columns stay in the engine between their starts, so that compiled code can send them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from flowmodel.arrays import Floats, Ints
from flowmodel.engine import Engine
from flowmodel.kernels import lanes
from flowmodel.kernels import programs as records
from flowmodel.kernels.columns import InputColumns
from flowmodel.kernels.schedule import STREAMS
from flowmodel.kernels.sharing import INDEX, NONE, PARKED, Indices, Records
from flowmodel.simulation.active import Left
from flowmodel.simulation.pruning import side_by_side
from flowmodel.simulation.transfer import Transfer, link_numbers


class Parked(NamedTuple):
    """A transfer that one lane sends, by the numbers of `kernels/programs.py`."""

    transfer: Transfer
    sending: int
    lane: int
    weight: float
    each_step: float  # how often it is sent


class ParkedTransfers(NamedTuple):
    """All the transfers of a job that has a simulator to itself, in the records of `kernels/programs.py`.

    The simulator's links have that `capacity`. The flows are the matrix's columns in that `order`.
    """

    matrix: sparse.csc_array
    capacity: Floats
    weight: Floats  # of each column,
    lane: Indices  # and its lane
    order: Indices
    sendings: Records
    phases: Records
    terms: Records
    footprints: Records
    rivals: Indices


def park_all(
    state: records.Programs, engine: Engine, own: ParkedTransfers, weights: Floats
) -> records.Programs:
    """Put a lone job's flows in its empty engine, and return the state. `weights` has each stream's."""
    matrix, weight, unset = own.matrix, own.weight * weights[own.lane % STREAMS], np.zeros(len(own.weight))
    columns = InputColumns(matrix.indptr, matrix.indices, matrix.data, unset, unset, weight, unset)
    engine._add(columns, own.order, int(matrix.indptr[-1]))
    lanes.park(engine.state, 0)
    return state._replace(
        phases=own.phases,
        terms=own.terms,
        owner=own.lane[own.order],
        footprints=own.footprints,
        rivals=own.rivals,
    )


def park(
    state: records.Programs, engine: Engine, old: Sequence[Parked], new: Sequence[Parked]
) -> records.Programs:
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
    lanes.park(engine.state, first)
    table = np.zeros(len(phases), records.PHASE)
    table["last"] = first + np.cumsum(counts)
    table["first"] = table["last"] - counts
    table["seconds"], table["scale"] = [phase.longest_s for phase in phases], 1.0
    table["terms"] = table["first"] - first + len(state.terms)
    table["footprint"] = np.repeat(own[len(old) :], lengths)
    numbers, last = [each.sending for each in new], len(state.phases) + np.cumsum(lengths)
    state.sendings["first"][numbers], state.sendings["last"][numbers] = last - lengths, last
    state.sendings["delay"][numbers] = [each.transfer.delay_s for each in new]
    owner = np.array([each.lane for each in new], INDEX)[whose]
    found, rivals = _rivals(list(footprints))
    return state._replace(
        phases=np.concatenate([state.phases, table], dtype=records.PHASE),
        terms=np.concatenate([state.terms, flow_terms(size, limit)], dtype=records.TERMS),
        owner=np.concatenate([state.owner, np.full(first - len(state.owner), NONE, INDEX), owner]),
        footprints=found,
        rivals=rivals,
    )


def flow_terms(size: Floats, limit: Floats) -> Records:
    """Return the records of flows with those sizes and limits."""
    terms = np.empty(len(size), records.TERMS)
    terms["size"], terms["limit"] = size, limit
    return terms


def left_to_send(state: records.Programs, engine: Engine, parked: Parked) -> Left | None:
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
    table, bounds = (
        np.zeros(len(lane), records.FOOTPRINT),
        np.searchsorted(own[apart], np.arange(len(lane) + 1)),
    )
    table["lane"], table["first"], table["last"] = lane, bounds[:-1], bounds[1:]
    return table, other[apart].astype(INDEX)
