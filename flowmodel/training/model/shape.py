"""The shape of a decoder-only model, with its exact parameter and FLOP counts."""

from collections import Counter
from collections.abc import Mapping
from functools import lru_cache
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, model_validator

from flowmodel.errors import InputError
from flowmodel.spec import Count, Index, Preset, shipped
from flowmodel.training.model.kinds import (
    LETTERS,
    FeedForwardName,
    LayerKind,
    MixerName,
    layer_kinds,
    pattern_parts,
)
from flowmodel.training.model.mixers import Indexer, Latent, LinearAttention, Recurrence, StateSpace

__all__ = ["MAX_LAYERS", "MODELS", "LayerKind", "Model", "WeightMatrix"]

MODELS: dict[str, dict[str, Any]] = shipped("models.toml")
MAX_LAYERS = 10_000
MAX_EXPERTS = 65_536


def _at_most(limit: int) -> AfterValidator:
    def check(value: int) -> int:
        if value > limit:
            raise InputError(f"{value} is past the limit of {limit:,}.")
        return value

    return AfterValidator(check)


def _check_letters(pattern: str) -> str:
    if strange := [letter for letter in pattern if letter not in LETTERS]:
        raise InputError(f"has the letter {strange[0]!r}. Write each layer as one of {' '.join(LETTERS)}.")
    return pattern


class WeightMatrix(NamedTuple):
    """A matrix of weights, and whether tensor parallelism divides its work by head or by width."""

    inputs: int
    outputs: int
    split: bool = True


def _weights(matrices: list[WeightMatrix]) -> int:
    return sum(matrix.inputs * matrix.outputs for matrix in matrices)


class Model(Preset):
    """Layers that each have a mixer, a feed-forward part or both. The defaults are those of Llama."""

    presets = MODELS
    section = "job.model"

    name: str = "custom"
    """What results call the model."""
    layers: Annotated[Count, _at_most(MAX_LAYERS)]
    """The number of layers, at most 10,000. With a pattern, by default its length."""
    hidden: Count
    """The width of the residual stream."""
    heads: Count
    """Attention heads."""
    kv_heads: Index = 0
    """Key-value heads, by default as many as heads. Fewer give grouped-query attention."""
    head_dim: Index = 0
    """The width of a head. By default, hidden / heads."""
    ffn_hidden: Index = 0
    """The width of the dense MLP. It is required if any layer is dense."""
    gated_mlp: bool = True
    """Whether the MLP has a gate, and so three matrices and not two, as with SwiGLU."""
    vocab: Count
    """Tokens in the vocabulary."""
    tied_embeddings: bool = False
    """Whether the head shares the embedding's weights."""
    parallel_mlp: bool = False
    """Whether attention and the MLP read the same input, as in GPT-J, Falcon and PaLM. That halves a dense
    layer's tensor-parallel collectives."""

    mixers: tuple[MixerName, ...] = ()
    """Each layer's mixer: full, window, sparse, linear, ssm or none. The list repeats to fill the layers. By
    default all are attention."""
    feed_forwards: tuple[FeedForwardName, ...] = ()
    """Each layer's feed-forward part: dense, experts or none. The list repeats to fill the layers. By default
    they are experts, if the model has any."""
    pattern: Annotated[str, AfterValidator(_check_letters)] = ""
    """A letter for each layer of one part: M ssm, G linear, * attention, D sparse, - dense and E experts."""
    sparse: Indexer | None = None
    """The indexer of sparse attention."""
    linear: LinearAttention | None = None
    """The heads of linear attention."""
    ssm: StateSpace | None = None
    """The heads and state of the state-space mixer."""
    gated_attention: bool = False
    """Whether attention's output has a gate, which is as wide as the output."""
    latent: Latent | None = None
    """The ranks and widths of multi-head latent attention. head_dim then includes rope_dim."""
    window: Index = 0
    """The sliding window of attention. 0 is none."""
    full_attention_layers: tuple[Index, ...] = ()
    """Layers that ignore the window, from 0."""

    experts: Annotated[Index, _at_most(MAX_EXPERTS)] = 0
    """Routed experts in a layer."""
    top_k: Index = 0
    """Experts that each token goes to."""
    expert_ffn_hidden: Index = 0
    """The width of a routed expert. By default, ffn_hidden."""
    expert_latent: Index = 0
    """The width to which tokens are projected before they travel to the routed experts. With 0 they keep the
    width hidden."""
    shared_experts: Index = 0
    """Experts that every token passes."""
    shared_ffn_hidden: Index = 0
    """The width of each shared expert. By default, expert_ffn_hidden."""
    shared_expert_gate: bool = False
    """Whether a learned gate scales the shared experts' output."""
    first_dense_layers: Index = 0
    """Leading layers without experts."""
    dense_layers: tuple[Index, ...] = ()
    """Any other layers without experts, from 0."""
    expert_groups: Index = 0
    """Groups into which the experts fall."""
    groups_per_token: Index = 0
    """The most expert groups that a token's experts lie in. dispatch: node_limited uses it."""
    mtp_layers: Annotated[Index, _at_most(16)] = 0
    """Layers of multi-token prediction, each with the model's last attention and last feed-forward part. They
    cost time and memory, but do not count in parameters."""

    positions: Literal["rotary", "learned", "none"] = "rotary"
    """How positions are encoded."""
    max_positions: Index = 0
    """Rows of a learned table of positions."""
    dropout: bool = False
    """Whether there is dropout on the residual stream, and on the scores of unfused attention."""
    norm: Literal["rms", "layer", "layer_without_bias", "layer_without_weights"] = "rms"
    """The kind of norm."""
    norms_per_layer: Count = 2
    """Norms in a layer that has both parts. A layer of one part has half as many."""
    qk_norm: Literal["none", "per_head", "across_heads"] = "none"
    """Whether and how queries and keys are normalized."""
    biases: tuple[Literal["qkv", "projection", "mlp", "router", "head"], ...] = ()
    """The matrix products that have a bias: any of qkv, projection, mlp, router and head."""
    other_layer_parameters: Index = 0
    """Further parameters in each layer."""
    other_parameters: Index = 0
    """Further parameters outside the layers."""

    @model_validator(mode="before")
    @classmethod
    def _layers_from_pattern(cls, keys: object) -> object:
        if isinstance(keys, Mapping) and isinstance(keys.get("pattern"), str) and keys["pattern"]:
            return {"layers": len(keys["pattern"]), **keys}
        return keys

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if not self.head_dim and self.hidden % self.heads:
            raise InputError(
                f"has hidden {self.hidden}, not a multiple of {self.heads} heads. Give head_dim."
            )
        expert_width = self.expert_ffn_hidden or (self.ffn_hidden if self.experts else 0)
        self.__dict__.update(
            kv_heads=self.kv_heads or self.heads,
            head_dim=self.head_dim or self.hidden // self.heads,
            expert_ffn_hidden=expert_width,
            shared_ffn_hidden=self.shared_ffn_hidden or expert_width,
        )
        if message := self._broken_rule():
            raise InputError(message)
        return self

    @lru_cache(maxsize=64)  # noqa: B019 - a model is checked again with each job that has it
    def _broken_rule(self) -> str | None:
        return next((message for broken, message in self._part_rules() + self._rules() if broken), None)

    def _part_rules(self) -> list[tuple[object, str]]:
        kinds, (mixers, feed_forwards) = set(self.layer_kinds), self._parts
        rules: list[tuple[object, str]] = [
            (
                self.pattern and (self.mixers or self.feed_forwards),
                "has a pattern, and mixers or feed_forwards too. Keep one of the two forms.",
            ),
            (not all(kind.parts for kind in kinds), "has a layer with neither part. Give it one."),
            ("window" in mixers and not self.window, "has window among its mixers but no window. Add it."),
            (
                self.window and not {"window", "attention"} & set(mixers),
                "has a window that no layer uses. Put window among its mixers, or remove it.",
            ),
            ("experts" in feed_forwards and not self.experts, "has expert layers but no experts. Add them."),
            (
                self.experts and "experts" not in feed_forwards,
                "has experts but no layer for them. Name such layers, or remove experts.",
            ),
            (self.expert_latent and not self.experts, "has expert_latent but no experts. Add experts."),
            (
                self.parallel_mlp and any(kind.parts < 2 for kind in kinds),
                "has parallel_mlp, which needs both parts in each layer. Remove it.",
            ),
        ]
        for name in ("sparse", "linear", "ssm"):
            used, shaped = name in mixers, getattr(self, name) is not None
            rules += [
                (used and not shaped, f"has {name} layers but not their shape. Add {name}."),
                (shaped and not used, f"has {name}, which no layer uses. Put it in mixers, or remove it."),
            ]
        return rules

    def _rules(self) -> list[tuple[object, str]]:
        listed = (*self.dense_layers, *self.full_attention_layers, self.first_dense_layers - 1)
        dense = any(kind.mlp and not kind.experts for kind in self.layer_kinds)
        groups = self.expert_groups
        return [
            (
                self.heads % self.kv_heads,
                f"has {self.heads} heads, not a multiple of kv_heads {self.kv_heads}.",
            ),
            (max(listed) >= self.layers, f"names layer {max(listed)}, but its last is {self.layers - 1}."),
            (dense and not self.ffn_hidden, "has dense layers but no ffn_hidden. Add it."),
            (self.experts and not self.expert_ffn_hidden, "has experts but no expert_ffn_hidden. Add it."),
            (self.experts and not 0 < self.top_k <= self.experts, f"needs a top_k from 1 to {self.experts}."),
            (
                not self.experts and (self.top_k or self.shared_experts),
                "has top_k or shared_experts but no experts. Add experts.",
            ),
            (self.parallel_mlp and self.experts, "has parallel_mlp, which is for dense models. Remove it."),
            (groups and self.experts % groups, f"cannot split {self.experts} experts into {groups} groups."),
            (self.groups_per_token > groups, f"has groups_per_token above its {groups} expert_groups."),
            (
                self.positions == "learned" and not self.max_positions,
                "has learned positions but no max_positions. Add it.",
            ),
            (
                self.latent and self.latent.rope_dim >= self.head_dim,
                f"has a latent.rope_dim that is not below head_dim {self.head_dim}, which includes it.",
            ),
        ]

    @property
    def _parts(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        if self.pattern:
            return pattern_parts(self.pattern)
        return self.mixers or ("attention",), self.feed_forwards or ("experts" if self.experts else "dense",)

    @property
    def layer_kinds(self) -> tuple[LayerKind, ...]:
        exceptions = self.full_attention_layers, self.first_dense_layers, self.dense_layers
        return layer_kinds(self.layers, *self._parts, self.window, *exceptions)

    @property
    def mixer_kinds(self) -> tuple[LayerKind, ...]:
        """One kind of layer for each of its mixers."""
        return _mixer_kinds(self)

    @property
    def mtp_kind(self) -> LayerKind:
        """A layer of multi-token prediction has the model's last attention and its last feed-forward part."""
        kinds = self.layer_kinds
        mixing = next((kind for kind in reversed(kinds) if kind.attends), kinds[-1])
        feeding = next((kind for kind in reversed(kinds) if kind.mlp), kinds[-1])
        return mixing._replace(experts=feeding.experts, mlp=feeding.mlp)

    def recurrence(self, kind: LayerKind) -> Recurrence | None:
        """Return the shape of a layer's linear or state-space mixer, if it has one."""
        mixer = self.linear if kind.mixer == "linear" else self.ssm if kind.mixer == "ssm" else None
        return mixer.recurrence if mixer else None

    def indexer(self, kind: LayerKind) -> Indexer | None:
        return self.sparse if kind.mixer == "sparse" else None

    def norms(self, kind: LayerKind) -> float:
        return self.norms_per_layer * kind.parts / 2

    @property
    def expert_hidden(self) -> int:
        """The width of a token on its way to the routed experts and back."""
        return self.expert_latent or self.hidden

    @property
    def value_dim(self) -> int:
        return self.latent.value_dim if self.latent else self.head_dim

    @property
    def mlp_matrices(self) -> int:
        return 3 if self.gated_mlp else 2

    def mlp_width(self, kind: LayerKind) -> int:
        """Width of the MLP that every token passes: the dense one, or the shared experts together."""
        return self.shared_experts * self.shared_ffn_hidden if kind.experts else self.ffn_hidden * kind.mlp

    def input_matrices(self, kind: LayerKind) -> list[WeightMatrix]:
        """Return the matrices that come before a layer's mixing of tokens, an indexer's aside."""
        if recurrence := self.recurrence(kind):
            return [WeightMatrix(self.hidden, recurrence.projected)]
        if not kind.mixes:
            return []
        queries, gate = self.heads * self.head_dim, self.gated_attention * self.mixed_width(kind)
        if not self.latent:
            return [WeightMatrix(self.hidden, queries + 2 * self.kv_heads * self.head_dim + gate)]
        q_rank, kv_rank, rope = self.latent.q_rank, self.latent.kv_rank, self.latent.rope_dim
        return [
            WeightMatrix(self.hidden, q_rank + kv_rank + rope, split=False),
            WeightMatrix(q_rank or self.hidden, queries),
            WeightMatrix(kv_rank, self.heads * (self.head_dim - rope + self.value_dim)),
            *[WeightMatrix(self.hidden, gate)] * self.gated_attention,
        ]

    def mixed_width(self, kind: LayerKind) -> int:
        """Return the width of a mixer's output, before its projection to `hidden`."""
        recurrence = self.recurrence(kind)
        return recurrence.values if recurrence else self.heads * self.value_dim * kind.mixes

    def indexer_matrices(self, kind: LayerKind) -> list[WeightMatrix]:
        """Return the matrices that give an indexer's queries, its one key, and the weights of its heads."""
        if not (indexer := self.indexer(kind)):
            return []
        source = (self.latent and self.latent.q_rank) or self.hidden
        return [
            WeightMatrix(source, indexer.heads * indexer.head_dim, split=False),
            WeightMatrix(self.hidden, indexer.head_dim + indexer.heads, split=False),
        ]

    def latent_expert_matrices(self, kind: LayerKind) -> list[WeightMatrix]:
        """Return the matrices that take tokens to the routed experts' width and back."""
        if not (kind.experts and self.expert_latent):
            return []
        return [
            WeightMatrix(self.hidden, self.expert_latent, False),
            WeightMatrix(self.expert_latent, self.hidden, False),
        ]

    def _mixer_weights(self, kind: LayerKind) -> int:
        return _weights(self.input_matrices(kind)) + self.mixed_width(kind) * self.hidden

    def _unsplit_weights(self, kind: LayerKind) -> int:
        gates = kind.experts * (self.experts + self.shared_expert_gate) * self.hidden
        return gates + _weights(self.indexer_matrices(kind) + self.latent_expert_matrices(kind))

    def _mlp_parameters(self, hidden: int, width: int) -> int:
        bias = (self.mlp_matrices - 1) * width + hidden if width and "mlp" in self.biases else 0
        return self.mlp_matrices * hidden * width + bias

    def _norm_parameters(self, width: int) -> int:
        return width * {"layer": 2, "layer_without_weights": 0}.get(self.norm, 1)

    @property
    def expert_parameters(self) -> int:
        """Of one routed expert."""
        return self._mlp_parameters(self.expert_hidden, self.expert_ffn_hidden)

    def split_parameters(self, kind: LayerKind) -> int:
        """A layer's parameters that tensor parallelism splits, routed experts aside."""
        recurrence = self.recurrence(kind)
        vectors = recurrence.split_vectors if recurrence else 0
        if kind.attends and "qkv" in self.biases:
            vectors += self.input_matrices(kind)[0].outputs
        return self._mixer_weights(kind) + vectors + self._mlp_parameters(self.hidden, self.mlp_width(kind))

    def replicated_parameters(self, kind: LayerKind) -> int:
        """A layer's parameters that every tensor-parallel rank holds whole."""
        normed = round(self.norms(kind) * self.hidden)
        vectors = self.other_layer_parameters + kind.experts * self.experts * ("router" in self.biases)
        if kind.attends:
            normed += self.latent.q_rank + self.latent.kv_rank if self.latent else 0
            if self.qk_norm != "none":
                normed += self.head_dim * (2 if self.qk_norm == "per_head" else self.heads + self.kv_heads)
            vectors += self.hidden * ("projection" in self.biases)
        if indexer := self.indexer(kind):
            vectors += 2 * indexer.head_dim  # the layer norm of its key
        if recurrence := self.recurrence(kind):
            vectors += recurrence.replicated_vectors
        return self._norm_parameters(normed) + self._unsplit_weights(kind) + vectors

    @property
    def input_parameters(self) -> int:
        """Before the first layer, the token table aside."""
        return self.other_parameters + (
            self.max_positions * self.hidden if self.positions == "learned" else 0
        )

    @property
    def output_parameters(self) -> int:
        """After the last layer, the token table aside."""
        return self._norm_parameters(self.hidden) + (self.vocab if "head" in self.biases else 0)

    def _parameters(self, experts: int) -> int:
        layers = sum(
            count * (self.split_parameters(kind) + self.replicated_parameters(kind))
            + count * kind.experts * experts * self.expert_parameters
            for kind, count in Counter(self.layer_kinds).items()
        )
        return layers + self.table_parameters + self.input_parameters + self.output_parameters

    @property
    def table_parameters(self) -> int:
        """Of the embedding's and the head's token tables together."""
        return (1 if self.tied_embeddings else 2) * self.vocab * self.hidden

    @property
    def parameters(self) -> int:
        return self._parameters(self.experts)

    @property
    def active_parameters(self) -> int:
        """All but the routed experts that a token does not visit."""
        return self._parameters(self.top_k)

    def _mixing_products(self, kind: LayerKind, seq_len: int) -> float:
        if recurrence := self.recurrence(kind):
            return recurrence.products_per_token
        indexer = self.indexer(kind)
        keys = min((indexer.top_k if indexer else kind.window) or seq_len, seq_len)
        scores = kind.attends * self.heads * (self.head_dim + self.value_dim) * keys
        # An indexer scores every key in the forward pass, and has gradients only for those that it picked.
        return scores + (indexer.heads * indexer.head_dim * (seq_len + 2 * keys) / 3 if indexer else 0)

    def flops_per_token(self, seq_len: int) -> float:
        """Forward and backward FLOPs as MFU counts them: no recomputation, no saving from the causal mask."""
        kinds = Counter(self.layer_kinds + ((self.mtp_kind,) * self.mtp_layers if self.mtp_layers else ()))
        products: float = (1 + self.mtp_layers) * self.vocab * self.hidden
        products += self.mtp_layers * 2 * self.hidden**2
        for kind, count in kinds.items():
            routed = kind.experts * self.top_k * self.expert_ffn_hidden * self.expert_hidden
            weights = self.mlp_matrices * (self.mlp_width(kind) * self.hidden + routed)
            weights += self._mixer_weights(kind) + self._unsplit_weights(kind)
            products += count * (weights + self._mixing_products(kind, seq_len))
        return 6.0 * products

    def describe(self) -> dict[str, Any]:
        """The figures that `flowmodel model` prints."""
        grouping = "multi-head" if self.kv_heads == self.heads else "grouped-query"
        shape = "layers hidden heads kv_heads head_dim ffn_hidden gated_mlp vocab tied_embeddings window"
        mixture = "experts top_k expert_ffn_hidden shared_experts" if self.experts else "experts"
        mixers = Counter(
            ("window" if kind.window else "full") if kind.mixer == "attention" else kind.mixer
            for kind in self.layer_kinds
            if kind.mixes
        )
        return {
            "name": self.name,
            "parameters": self.parameters,
            "active_parameters": self.active_parameters,
            "attention": "latent" if self.latent else grouping,
            "mixers": ", ".join(f"{count} {name}" for name, count in mixers.items()),
            **{name: getattr(self, name) for name in f"{shape} {mixture}".split()},
            "expert_layers": sum(kind.experts for kind in self.layer_kinds),
            "flops_per_token_at_4096": self.flops_per_token(4096),
            "bf16_weights_bytes": 2 * self.parameters,
            "training_state_bytes": 18 * self.parameters,  # bf16 weights, fp32 gradients, copy and moments
        }


@lru_cache(maxsize=256)
def _mixer_kinds(model: Model) -> tuple[LayerKind, ...]:
    return tuple({kind.mixer: kind for kind in dict.fromkeys(model.layer_kinds)}.values())
