"""The job keys that decide what one GPU computes and holds."""

import math
from collections.abc import Callable, Mapping
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, model_validator

from flowmodel.errors import InputError, warn
from flowmodel.spec import Count, Duration, Index, Positive, Spec
from flowmodel.training.framework import Framework
from flowmodel.training.model.mixers import Recurrence
from flowmodel.training.model.shape import LayerKind, Model

Module = Literal[
    "core_attn", "mla_up_proj", "gdn_norm_out", "layernorm", "mlp", "moe", "moe_act", "shared_experts"
]
# Bytes of an element as a layer's matrix products take it. NVFP4 has a one-byte scale for every 16.
OPERAND_BYTES = {"fp32": 4.0, "bf16": 2.0, "fp16": 2.0, "fp8": 1.0, "mxfp8": 1.0, "nvfp4": 0.5 + 1 / 16}
# Bytes a parameter of the optimizer's moments.
MOMENT_BYTES = {"adam": 8, "adam_bf16": 4, "momentum": 4, "muon": 4, "sgd": 0}


class StateBytes(NamedTuple):
    """The bytes that a GPU holds for each parameter, before ZeRO divides them."""

    weights: float
    gradients: float
    optimizer: float


class BytesPerParameter(Spec):
    """Bytes held for each parameter, in place of those that the precision and the optimizer imply."""

    weights: Positive | None = None
    """The weights, with any quantized copies."""
    gradients: Positive | None = None
    """The gradients, with any copies."""
    optimizer: Annotated[float, Field(ge=0)] | None = None
    """The optimizer's state, with the fp32 copy of the weights."""


class PassTimes(Spec):
    """Measured compute time for one micro-batch on one GPU, without communication or recomputation."""

    forward: Annotated[Duration, Field(gt=0)]
    """The forward pass of one micro-batch on one GPU."""
    backward: Annotated[Duration, Field(gt=0)]
    """The backward pass of that micro-batch, without recomputation."""


class LayerTimes(Spec):
    """Measured times that replace the estimates.

    `seq_len`, `micro_batch` and `tp` say where they were measured, if not at the job's own values. The
    job's estimates are then scaled by the ratio of measured to estimated time at that shape.
    """

    dense: PassTimes | None = None
    """The forward and backward time of a dense layer."""
    expert: PassTimes | None = None
    """The forward and backward time of a layer with experts."""
    head: PassTimes | None = None
    """The forward and backward time of the output head."""
    seq_len: Count | None = None
    """The sequence length at which the times were measured. By default, the job's."""
    micro_batch: Count | None = None
    """The micro-batch at which the times were measured. By default, the job's."""
    tp: Count | None = None
    """The tensor parallel size at which the times were measured. By default, the job's."""


class ComputeOptions(Spec):
    """The part of a job that compute and memory depend on."""

    model: Annotated[Model, BeforeValidator(lambda value: Model.of(value))]
    """A preset, the path of a config.json, or the model's shape."""
    seq_len: Count
    """Tokens in a sequence."""
    micro_batch: Count = 1
    """Sequences that a replica takes at once."""
    tp: Count = 1
    """The tensor parallel size."""
    cp: Count = 1
    """The context parallel size."""
    ep: Count = 1
    """GPUs among which the experts are divided."""
    etp: Count | None = None
    """The tensor parallel size of the routed experts. By default 1 if ep is above 1, and otherwise tp."""
    sequence_parallel: bool = False
    """Whether norms and the residual stream are split over tp too."""
    cp_mode: Literal["ring", "all_to_all"] = "ring"
    """How context parallelism exchanges keys and values: round a ring, or by all_to_all as in Ulysses."""
    zero_stage: Literal[0, 1, 2, 3] = 0
    """What is sharded over the replicas: 1 the optimizer's state (Megatron's distributed optimizer), 2 also
    gradients, and 3 also weights (FSDP's FULL_SHARD)."""
    recompute: Literal["none", "elementwise", "selective", "per_op", "full"] = "none"
    """What is run again before a layer's backward pass."""
    recompute_modules: Annotated[
        tuple[Module, ...],
        BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
        Field(min_length=1),
    ] = ("core_attn",)
    """The modules that selective recomputation runs again, by default [core_attn]. Giving them makes
    selective the default of recompute."""
    recompute_share: Annotated[Positive, Field(le=1)] = 1.0
    """The share of layers that recompute applies to. They are spread evenly."""
    attention: Literal["fused", "unfused", "flash1", "flash2", "flash3", "cudnn"] = "fused"
    """The attention kernel. fused is the framework's own, and flash3 is an alias of cudnn."""
    loss_chunk: Index = 0
    """Tokens whose logits a GPU holds at once. 0 is the whole micro-batch."""
    precision: Literal["bf16", "fp16", "fp8", "mxfp8", "nvfp4", "fp32"] = "bf16"
    """The precision of matrix products. fp8 has a scale for each tensor, and mxfp8 one for each block."""
    narrow_weights: bool | None = None
    """Whether weights are held and gathered in 8 or 4 bits alone. By default, under fp8 with ZeRO."""
    activation_storage: Literal["plain", "fp8"] = "plain"
    """With fp8, as in DeepSeek-V3, an MLP's inner tensors are kept in 8 bits and attention's output in 12."""
    grad_precision: Literal["fp32", "bf16", "fp16"] | None = None
    """The precision in which gradients are accumulated and reduced. By default the framework's, or fp16 under
    that precision. fp16 is an alias of bf16."""
    optimizer: Literal["adam", "adam_bf16", "momentum", "muon", "sgd"] = "adam"
    """The optimizer. Its state takes 12 bytes a parameter for adam, 8 for adam_bf16 (16-bit moments), its
    alias momentum, and muon, and 4 for sgd."""
    bytes_per_parameter: BytesPerParameter | None = None
    """Bytes held for each parameter, if not the usual ones."""
    framework: Annotated[Framework, BeforeValidator(lambda value: Framework.of(value))] = Field(
        default_factory=lambda: Framework.of("megatron")
    )
    """The training software, by default megatron."""
    layer_times: LayerTimes | None = None
    """Measured times that replace the estimates."""

    @model_validator(mode="before")
    @classmethod
    def _modules_imply_selective(cls, keys: object) -> object:
        if isinstance(keys, Mapping) and "recompute_modules" in keys:
            return {"recompute": "selective", **keys}
        return keys

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        model = self.model
        _require("cp", self.cp, lambda n: self.seq_len % n == 0, f"does not divide seq_len {self.seq_len}")
        for kind in model.mixer_kinds:
            if recurrence := model.recurrence(kind):
                self._check_recurrence(recurrence, kind.mixer)
            elif kind.attends:
                self._check_attention(kind)
        return self

    def _check_attention(self, kind: LayerKind) -> None:
        model = self.model
        _require(
            "tp",
            self.tp,
            lambda n: model.heads % n == 0 and (model.kv_heads % n == 0 or n % model.kv_heads == 0),
            f"does not split the model's {model.heads} heads and {model.kv_heads} key-value heads evenly",
        )
        if kind.mixer == "sparse" and self.attention_kernel == "unfused":
            key = "job.precision" if self.precision == "fp32" else "job.attention"
            raise InputError(
                f"Sparse attention is modelled only as a fused 16-bit kernel. Change {key}.", key
            )
        if self.cp_mode != "all_to_all" or self.cp == 1:
            return
        if kind.mixer == "sparse":
            raise InputError(
                "job.cp_mode all_to_all cannot divide sparse attention, whose heads share one choice of "
                "keys. Use ring.",
                "job.cp_mode",
            )
        heads = model.heads // self.tp
        reason = f"does not divide heads / tp = {heads}, as cp_mode all_to_all needs"
        _require("cp", self.cp, lambda n: heads % n == 0, reason)

    def _check_recurrence(self, recurrence: Recurrence, mixer: str) -> None:
        """A state runs the length of the sequence, so both tp and cp divide the heads, as in Megatron-LM."""
        shared = recurrence.key_heads
        named = f"the {mixer} mixer's {'key heads' if recurrence.delta else 'groups'}"
        _require("tp", self.tp, lambda n: shared % n == 0, f"does not divide {named}, which are {shared}")
        keys, heads = shared // self.tp, recurrence.value_heads // self.tp
        _require(
            "cp",
            self.cp,
            lambda n: keys % n == 0 or (not recurrence.delta and n % keys == 0 and heads % n == 0),
            f"does not split {named} and its heads evenly, of which a tensor rank has {keys} and {heads}",
        )

    @model_validator(mode="after")
    def _check_precision(self) -> Self:
        if self.narrow_weights and not self.fp8:
            key = "job.narrow_weights"
            raise InputError(f"{key} needs precision fp8, mxfp8 or nvfp4. Set one, or remove it.", key)
        if self.precision == "fp32" and self.attention not in ("fused", "unfused"):
            raise InputError(
                f"job.attention {self.attention} has no fp32 kernel. Use unfused, or a 16-bit precision.",
                "job.attention",
            )
        return self

    @model_validator(mode="after")
    def _check_expert_shards(self) -> Self:
        model = self.model
        if model.experts:
            width = model.expert_ffn_hidden
            _require(
                "ep", self.ep, lambda n: model.experts % n == 0, f"does not divide {model.experts} experts"
            )
            _require(
                "etp", self.expert_tp, lambda n: width % n == 0, f"does not divide the experts' width {width}"
            )
        else:
            _require("ep", self.ep, lambda n: n == 1, "needs a model with experts")
            _require("etp", self.etp or 1, lambda n: n in (1, self.tp), "needs a model with experts")
        return self

    @model_validator(mode="after")
    def _check_layer_times(self) -> Self:
        for name, experts in (("dense", False), ("expert", True)):
            given = self.layer_times and getattr(self.layer_times, name)
            if given and all(kind.experts != experts for kind in self.model.layer_kinds):
                warn(f"job.layer_times.{name} is not used: the model has no {name} layers.")
        return self

    @model_validator(mode="after")
    def _check_recompute_share(self) -> Self:
        if self.recompute_share < 1 and self.recompute == "none":
            key = "job.recompute_share"
            raise InputError(f"{key} needs something to recompute. Set recompute, or remove it.", key)
        if self.recompute != "selective" and self.recompute_modules != ("core_attn",):
            warn(f"job.recompute_modules is not used: recompute is {self.recompute}, not selective.")
        return self

    @property
    def layer_kinds(self) -> tuple[LayerKind, ...]:
        """The model's layers, with those that are recomputed spread evenly among them."""
        kinds = self.model.layer_kinds
        if self.recompute_share == 1:
            return kinds
        layers, redone = len(kinds), round(self.recompute_share * len(kinds))
        return tuple(kind._replace(kept=i * redone % layers >= redone) for i, kind in enumerate(kinds))

    def recompute_of(self, kind: LayerKind) -> str:
        return "none" if kind.kept else self.recompute

    def reruns_feed_forward(self, kind: LayerKind) -> bool:
        """Whether a layer runs its whole feed-forward part again, with that part's collectives."""
        recompute, module = self.recompute_of(kind), "moe" if kind.experts else "mlp"
        return recompute == "full" or (recompute == "selective" and module in self.recompute_modules)

    def reruns_mlp(self, kind: LayerKind) -> bool:
        """Whether a layer runs its dense MLP or its shared experts again."""
        shared = kind.experts and self.recompute_of(kind) == "selective"
        return self.reruns_feed_forward(kind) or (shared and "shared_experts" in self.recompute_modules)

    @property
    def expert_tp(self) -> int:
        """Tensor-parallel size of the routed experts: `etp`, else 1 under expert parallelism, else `tp`."""
        return self.etp or (1 if self.ep > 1 else self.tp)

    @property
    def fp8(self) -> bool:
        """Whether the layers' matrix products take operands of 8 bits or fewer."""
        return self.precision in ("fp8", "mxfp8", "nvfp4")

    @property
    def element_bytes(self) -> int:
        """Per element of an activation that is not quantized."""
        return 4 if self.precision == "fp32" else 2

    @property
    def operand_bytes(self) -> float:
        """Per element that enters one of the layers' matrix products."""
        return OPERAND_BYTES[self.precision]

    @property
    def grad_bytes(self) -> int:
        """Per parameter, as accumulated and reduced."""
        usual = self.precision if self.precision in ("fp32", "fp16") else self.framework.grad_precision
        return 4 if (self.grad_precision or usual) == "fp32" else 2

    @property
    def weight_bytes(self) -> float:
        """Per parameter, as gathered. By default, weights with one scale per tensor travel as fp8."""
        usual = self.precision == "fp8" and self.zero_stage > 0
        narrow = usual if self.narrow_weights is None else self.narrow_weights
        return self.operand_bytes if narrow else self.element_bytes

    def usual_state_bytes(self) -> StateBytes:
        """Return the bytes a parameter that the precision, the optimizer and the framework imply."""
        weights: float = self.element_bytes
        if self.fp8:  # a quantized copy and its transpose, beside any 16-bit weights
            weights = 2 * self.operand_bytes + weights * (self.weight_bytes == weights)
        master = 0 if self.precision == "fp32" else 4
        moments, framework = MOMENT_BYTES[self.optimizer], self.framework
        if framework.sharding == "fsdp" and self.zero_stage >= 2:
            # FSDP's shards of the weights and gradients are fp32. Narrower weights exist only while gathered.
            whole = self.zero_stage == 2
            return StateBytes(weights, 4, master + moments) if whole else StateBytes(4, 4, moments)
        by_parts = framework.sharding == "deepspeed" and self.zero_stage == 3  # it updates a part at a time
        scaled = self.precision == "fp16" and self.grad_bytes == 2
        copy = 4 * (framework.main_gradients and scaled and not by_parts)
        return StateBytes(weights, self.grad_bytes, master + moments + copy)

    @property
    def state_bytes(self) -> StateBytes:
        usual, given = self.usual_state_bytes(), self.bytes_per_parameter
        return usual._replace(**given.model_dump(exclude_none=True)) if given else usual

    @property
    def table_state_bytes(self) -> int:
        """Further state for each parameter of the embedding and the head, which Muon leaves to Adam."""
        given = self.bytes_per_parameter and self.bytes_per_parameter.optimizer is not None
        return MOMENT_BYTES["adam"] - MOMENT_BYTES["muon"] if self.optimizer == "muon" and not given else 0

    @property
    def optimizer_bytes(self) -> float:
        """Per parameter, as a mean over the model: the fp32 copy and the moments."""
        model, further = self.model, self.table_state_bytes
        given = self.bytes_per_parameter.optimizer if self.bytes_per_parameter else None
        usual = 4 * (self.precision != "fp32") + MOMENT_BYTES[self.optimizer]
        return (usual if given is None else given) + (
            further and further * model.table_parameters / model.parameters
        )

    @property
    def attention_kernel(self) -> str:
        if self.precision == "fp32":  # FlashAttention and cuDNN take 16 bits or fewer
            return "unfused"
        kernel = self.framework.attention if self.attention == "fused" else self.attention
        return "cudnn" if kernel == "flash3" else kernel


def _require(name: str, value: int, valid: Callable[[int], bool], reason: str) -> None:
    if valid(value):
        return
    reach = 4096  # how far to look for a valid neighbour
    below = next(n for n in range(min(value - 1, reach), 0, -1) if valid(n))
    above = next((n for n in range(value + 1, value + reach) if valid(n)), math.inf)
    nearest = f"{below} or {above}" if above < math.inf else f"{below}"
    raise InputError(f"job.{name} {value} {reason}. Try {nearest}.", f"job.{name}")
