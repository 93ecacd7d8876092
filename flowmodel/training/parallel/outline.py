"""The outline of a transformer's step: what each stage runs in each pass, with its blocks left blank.

An outline cuts the model into chunks, deals those to the stages, and weaves in the data-parallel traffic. It
holds no time and no size of an activation, so jobs that differ only in those share one.
"""

import operator
from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple, TypeVar

import numpy as np

from flowmodel.arrays import Ints
from flowmodel.kernels.schedule import EP, START, WAIT
from flowmodel.training.job import Job
from flowmodel.training.model.compute import Parameters
from flowmodel.training.parallel.blocks import Block, Blocks
from flowmodel.training.parallel.dims import ParallelPlan
from flowmodel.training.parallel.fsdp import Bucket, Sharding, total_parameters
from flowmodel.training.parallel.groups import Patterns
from flowmodel.training.parallel.schedules import PassKind, Turn
from flowmodel.training.task_graph import Exchange, Routine, Tasks, chain

T = TypeVar("T")

Chunk = tuple[tuple[Block, ...], bool, bool]  # its blocks, and whether it is the model's first, and its last

_PHASES, _TURNS = tuple(PassKind), tuple(Turn)
_VARIANTS = len(PassKind) * len(Turn)  # of a pass through one chunk
# The job's keys that reach an outline only through its blocks and its layout.
_UNSEEN = {"seq_len", "micro_batch", "global_batch", "train_tokens", "layers_per_stage", "placement"}
_UNSEEN |= {"recompute", "overlap_tp", "overlap_tp_grads"}
_seen = operator.attrgetter(*(name for name in Job.model_fields if name not in _UNSEEN))


class StageRoutines(NamedTuple):
    """The numbers of one stage's routines, and its parameters."""

    passes: list[int]  # by the order's variant
    ends: list[int]  # those that open, reduce, mirror and update
    parameters: Parameters


class Outline(NamedTuple):
    """Routines whose first tasks are blanks: for `regather`, and then for each routine of each block.

    Many outlines are kept, so they hold plain tuples, which the garbage collector need not visit.
    """

    routines: tuple[tuple[int, ...], ...]
    tasks: tuple[tuple[int, int, int], ...]  # the op, lane and operand of those after the first blanks
    exchanges: tuple[Exchange, ...]
    updates: dict[int, Parameters]  # the blanks for the optimizer's updates
    passes: Ints  # (stages, variants)
    ends: Ints  # (4, stages)
    parameters: Sequence[Parameters]  # of each stage

    def filled(
        self, tasks: Tasks, blocks: Blocks, regather: Routine, update: Callable[[Parameters], Routine]
    ) -> list[Routine]:
        """Return the routines by number, with their blanks filled, as routines of the blocks' `tasks`.

        `regather` follows the arrival of a stage's input, and `update` gives the optimizer's routine.
        """
        pieces = [regather, *(routine for block in _every(blocks) for routine in block.routines)]
        for op, lane, operand in self.tasks:
            if op == START:
                pieces.append(tasks.start(*self.exchanges[operand]))
            else:
                pieces.append(tasks.wait(lane, operand) if op == WAIT else update(self.updates[len(pieces)]))
        piece = [each.tobytes() for each in pieces].__getitem__
        return [chain(map(piece, routine)) for routine in self.routines]


def cut(layers: tuple[T, ...], chunk_layers: tuple[int, ...]) -> list[tuple[T, ...]]:
    """Cut a tuple with an entry for each layer into chunks of those sizes."""
    return [layers[start:end] for start, end in pairwise(accumulate(chunk_layers, initial=0))]


def outline_of(job: Job, layout: ParallelPlan, patterns: Patterns, blocks: Blocks, splits: bool) -> Outline:
    """Return the outline of a step through those blocks. If it `splits`, weight gradients have own passes."""
    shapes = ((*block.parameters, block.paired is None, block.draining is None) for block in _every(blocks))
    key: Hashable = _seen(job), layout.chunk_layers, layout.dense_shards, layout.expert_shards, *shapes
    found: Outline = patterns.outlines.get(
        key, lambda: _OutlineWriter(job, layout, patterns, blocks, splits).write()
    )
    return found


def _every(blocks: Blocks) -> list[Block]:
    """The blocks, and then their other forms."""
    found = [blocks.embedding, blocks.head, *blocks.layers.values()]
    found += [block.paired for block in found if block.paired]
    return found + [block.draining for block in found if block.draining]


class _OutlineWriter:
    """Numbers the routines of stages. Most chunks are alike, so each pass is written once."""

    def __init__(
        self, job: Job, layout: ParallelPlan, patterns: Patterns, blocks: Blocks, splits: bool
    ) -> None:
        self.job, self.layout, self.patterns = job, layout, patterns
        self.tasks = tasks = Tasks()
        self._regather, self._updates = tasks.blank(), dict[int, Parameters]()
        self._blanks = {block: (tasks.blank(), tasks.blank(), tasks.blank()) for block in _every(blocks)}
        self._blocks = blocks
        self.sharding = Sharding(job, layout, patterns, tasks, splits)
        phases = _PHASES[: 2 + splits]
        self._reductions = {
            phase: [self.sharding.reduction(phase, turn) for turn in _TURNS] for phase in phases
        }
        self._chunks: dict[tuple[Chunk, bool], tuple[list[Bucket], list[int]]] = {}

    def write(self) -> Outline:
        job, blocks = self.job, self._blocks
        layers = {kind: self._blank(block) for kind, block in blocks.layers.items()}
        pieces = cut(tuple(map(layers.__getitem__, job.layer_kinds)), self.layout.chunk_layers)
        pieces[0] = (self._blank(blocks.embedding), *pieces[0])
        pieces[-1] = (*pieces[-1], self._blank(blocks.head))
        chunks = [(piece, index == 0, index == len(pieces) - 1) for index, piece in enumerate(pieces)]
        held = [tuple(chunks[chunk] for chunk in own) for own in job.stage_chunks]
        written = {each: self._stage(each) for each in dict.fromkeys(held)}
        passes, ends, parameters = zip(*map(written.__getitem__, held), strict=True)
        tasks = self.tasks
        return Outline(
            tasks.routines(),
            tuple(task[:3] for task in tasks.tasks[1 + len(PassKind) * len(self._blanks) :]),
            tuple(tasks.exchanges),
            self._updates,
            np.array(passes),
            np.array(ends).T.copy(),
            parameters,
        )

    def _blank(self, block: Block) -> Block:
        others = (each and self._blank(each) for each in (block.paired, block.draining))
        return Block(self._blanks[block], block.parameters, *others)

    def _stage(self, chunks: tuple[Chunk, ...]) -> StageRoutines:
        tasks, sharding, fold = self.tasks, self.sharding, self.job.pipeline_schedule.fold
        written = [self._chunk(chunk) for chunk in chunks]
        opening = sharding.opening([buckets for buckets, _ in written])
        passes: list[int] = []
        gathers_left = len(opening)
        for (_, starts_model, _), (buckets, numbers) in zip(chunks, written, strict=True):
            passes += numbers
            if opening:
                first = self._regather * (not starts_model) + sharding.first_forward(buckets, gathers_left)
                passes[Turn.OUTERMOST - len(numbers)] = tasks.number(first)
                gathers_left -= sum(len(bucket.transfers.gather) for bucket in buckets)
        if fold:
            passes += [*(number for chunk in chunks for number in self._chunk(chunk, paired=True)[1]), 0]
        parameters = total_parameters([block for blocks, _, _ in chunks for block in blocks])
        before, after = sharding.closing(parameters)
        mirror = chain()
        if fold == "mirror":  # each copy of the two chunks has the gradients of half of the micro-batches
            size = self.layout.shard_of(parameters) * self.job.reduced_grad_bytes
            mirror = tasks.blocking(self.patterns.mirror, size)
        update = tasks.blank()
        self._updates[update[0]] = parameters
        return StageRoutines(
            passes, list(map(tasks.number, (opening, before, mirror, update + after))), parameters
        )

    def _chunk(self, chunk: Chunk, paired: bool = False) -> tuple[list[Bucket], list[int]]:
        """A chunk's buckets, and its routines by phase and turn, alone or as they run in a pair."""
        if (chunk, paired) not in self._chunks:
            blocks = tuple(block.paired or block for block in chunk[0]) if paired else chunk[0]
            buckets = draining = self.sharding.buckets(blocks)
            if self._blocks.head.draining:
                draining = self.sharding.buckets(tuple(block.draining or block for block in blocks))
            numbers = [
                number
                for phase in self._reductions
                for number in self._turns(chunk, (buckets, draining), phase, paired)
            ]
            self._chunks[chunk, paired] = buckets, numbers + [0] * (_VARIANTS - len(numbers))
        return self._chunks[chunk, paired]

    def _turns(
        self, chunk: Chunk, buckets: tuple[list[Bucket], list[Bucket]], phase: PassKind, paired: bool
    ) -> list[int]:
        """The second list of `buckets` serves the passes that reduce their gradients."""
        _, first, last = chunk
        receives = phase != PassKind.WEIGHT_GRAD and not (first if phase == PassKind.FORWARD else last)
        turns_back = phase == PassKind.BACKWARD and last and self.job.pipeline_schedule.keeps_last_weights
        reductions = self._reductions[phase]
        ends_pair = self.tasks.wait(EP) if paired and phase == PassKind.WEIGHT_GRAD else chain()
        numbers = {
            reduction: self.tasks.number(
                self._regather * receives
                + self.sharding.through(buckets[bool(reduction)], phase, reduction, turns_back)
                + ends_pair
            )
            for reduction in dict.fromkeys(reductions)
        }
        return [numbers[reduction] for reduction in reductions]
