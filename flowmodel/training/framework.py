"""Training software: its kernels, how it shards state, its defaults, and the features that it lacks.

The presets are in data/frameworks.toml. `launchable.py` holds a job against what its framework lacks.
"""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from flowmodel.spec import Preset, Spec, shipped

FRAMEWORKS: dict[str, dict[str, Any]] = shipped("frameworks.toml")

Fusion = Literal["norm", "activation", "rope", "loss", "accumulation", "optimizer", "permute", "cast"]

_LAYER_MATRICES = 4
_PREFETCHED_PARAMETERS = 5e7  # DeepSpeed's stage3_prefetch_bucket_size


class ShardingRule(NamedTuple):
    """When a stage gathers its weights and reduces its gradients, and which of them it holds whole."""

    gathers: int  # times for each micro-batch: 1 is in the forward pass, 2 in both. 0 is once a step
    reduces: Literal["step", "round", "pass"]  # a round is pp micro-batches
    whole_weights: bool
    whole_gradients: bool  # of the whole stage, or if it `reduces` each round, of the chunk at work
    scatters: bool = True  # or else it all-reduces, and each replica drops the shards of the others
    by_matrix: bool = False  # one gather takes whole matrices until it has enough, and not a whole layer

    def pieces(self, parameters: float) -> int:
        """Return the number of collectives that gather a layer of so many parameters."""
        most = _LAYER_MATRICES if self.by_matrix else 1
        return max(1, min(int(parameters / _PREFETCHED_PARAMETERS), most))


class JobDefaults(Spec):
    """The values that a job's keys have under a framework, unless the job gives its own."""

    zero_stage: Literal[0, 1, 2, 3] | None = None
    """The default of job.zero_stage."""
    pipeline_zero_stage: Literal[0, 1, 2, 3] | None = None
    """The default of job.zero_stage in a pipeline, if it differs."""
    sequence_parallel: bool | None = None
    """The default of job.sequence_parallel."""
    overlap_tp_grads: bool | None = None
    """The default of job.overlap_tp_grads."""


class Framework(Preset):
    """Training software: its kernels, its way of sharding, its defaults and what it cannot run."""

    presets = FRAMEWORKS
    section = "job.framework"

    name: str = "The framework"
    """What messages call it."""
    fused: tuple[Fusion, ...] = ()
    """The kernels that the framework fuses: any of norm, activation, rope, loss, accumulation (of gradients,
    in their GEMM), optimizer, permute and cast."""
    attention: Literal["flash1", "flash2", "cudnn"] = "flash2"
    """The attention kernel, unless the job names one."""
    grouped_experts: bool = True
    """Whether all of a GPU's experts run in one launch."""
    compiled: bool = False
    """Whether a compiler plans the kernels. Full recomputation then skips a layer's last product, and grouped
    experts cost the host nothing for each expert."""
    graphs: bool = False
    """Whether kernels are replayed from a captured graph, so that the host never holds the GPU up."""
    tuned: bool = False
    """Whether arithmetic is faster by the constant compute.tuned_gain, as in a vendor's tuned recipes."""
    grad_precision: Literal["fp32", "bf16"] = "fp32"
    """The precision of gradients, unless the job names one."""
    sharding: Literal["megatron", "megatron-fsdp", "deepspeed", "fsdp"] = "megatron"
    """Whose way of sharding it follows, which decides when weights are gathered and gradients reduced.
    megatron-fsdp differs from megatron only at ZeRO stage 2 in a pipeline."""
    main_gradients: bool = False
    """Whether its optimizer keeps an fp32 copy of fp16 gradients, in which to undo the loss scaling."""
    defaults: JobDefaults = JobDefaults()
    """The framework's own defaults for the job's keys."""
    lacks: tuple[str, ...] = ()
    """The features that it cannot launch. The last table of docs/scenario-keys.md lists them."""

    def sharding_rule(self, zero_stage: int, pipelined: bool) -> ShardingRule:
        """Return when a job at this ZeRO stage moves its weights and gradients."""
        deepspeed = self.sharding == "deepspeed"
        if zero_stage < 2:
            return ShardingRule(0, "step", True, True, scatters=not deepspeed)
        if self.sharding == "fsdp" and pipelined:
            # PyTorch's pipelines turn off both the reduction and the resharding after a backward pass.
            return ShardingRule(zero_stage - 2, "step", True, True)
        if zero_stage == 3:
            return ShardingRule(2, "pass", False, False, by_matrix=deepspeed)
        if self.sharding == "fsdp":
            return ShardingRule(1, "pass", True, False)
        if self.sharding == "megatron-fsdp":
            return ShardingRule(0, "pass", True, False)
        return ShardingRule(0, "round", True, pipelined, scatters=not deepspeed)


def with_framework_defaults(keys: Any) -> Any:
    """Return a job's keys, with their framework's defaults for those that they leave out."""
    if not isinstance(keys, Mapping) or keys.get("framework") is None:
        return keys
    given = vars(Framework.of(keys["framework"]).defaults)
    defaults = {name: value for name, value in given.items() if value is not None}
    if (stage := defaults.pop("pipeline_zero_stage", None)) is not None and keys.get("pp", 1) != 1:
        defaults["zero_stage"] = stage
    return {**defaults, **keys}
