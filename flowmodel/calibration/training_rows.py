"""A row of a table of training runs, as the `job` of a scenario.

Only keys that any user can write come out of here. Where the table is silent, the defaults are what
someone who runs that software would have. docs/calibration.md lists them.
"""

import math
import re
from typing import Any

from flowmodel.calibration.measurements import Row
from flowmodel.calibration.training_software import Software, software_of
from flowmodel.errors import InputError
from flowmodel.fabric import Node
from flowmodel.fabric.gpu import Gpu
from flowmodel.training.model.shape import MODELS

PLAIN_BUBBLE = 0.15  # a run that does not say is taken to interleave if its bubble would be larger
MICRO_BATCH_TOKENS = 8192  # per GPU, of a run without a pipeline that does not say
DEEPEP_YEAR = 2025
SHARDED = "[fh]sdp|titan|zero.?3|composer|foundry|olmo|lingua|maxtext|metaseq"  # frameworks, by default
WIDE_GRADIENTS = "titan|lingua|olmo|automodel|nanotron"
PRECISIONS = {name: name for name in ("bf16", "fp16", "fp8", "mxfp8")}
PRECISIONS |= {"bfloat16": "bf16", "float16": "fp16", "float8": "fp8", "fp8-hybrid": "fp8"}
NARROW = r"fp?[48]|int8|e4m3"  # any other format of a byte or less is nearest to fp8
RECOMPUTE = {name: name for name in ("none", "selective", "full", "partial")} | {"0": "none", "1": "full"}
KERNELS = {"0": "unfused", "1": "flash1", "2": "fused", "3": "flash3", "4": "cudnn", "cudnn": "cudnn"}
KERNELS |= {"no": "unfused", "false": "unfused", "yes": "fused", "true": "fused"}
ZERO_STAGES = {str(stage): str(stage) for stage in range(4)} | {"fsdp": "3", "hsdp": "3", "ddp": "0"}
NANOTRON_FUSED = ["norm", "rope", "optimizer"]  # its gated activation and its loss are plain PyTorch
LATENT = {"q_rank": 1536, "kv_rank": 512, "rope_dim": 64, "value_dim": 128}  # DeepSeek's


def size(row: Row, column: str, default: int | None = None, quiet: bool = False) -> int:
    """A count of 1 or more. Where there is a default, a 0 is taken for an empty cell."""
    return row.count(column, least=1) if default is None else row.count(column, default, quiet) or default


def job_of(row: Row, node: Node) -> dict[str, Any]:
    """The `job` section that describes the row's run."""
    software = software_of(row)
    dims = _dims(row)
    by_heads = dims["cp"] > 1 and bool(software.flag("cp_all_to_all|cp_a2a|ulysses"))
    model = _model(row, software, dims["tp"] * (dims["cp"] if by_heads else 1))
    job = {
        "model": model,
        "framework": {
            "preset": software.family,
            "lacks": [],  # it was launched, by whatever fork
            **({"sharding": "deepspeed"} if software.under_deepspeed else {}),
            **({"fused": NANOTRON_FUSED} if "nanotron" in software.name else {}),
            **({"graphs": True} if software.flag("cuda_?graph") else {}),
        },
        "cp_mode": "all_to_all" if by_heads else "ring",
        **dims,
        **_kernels(row, software, node.gpu),
        **_recomputation(row, software),
        **_tensor_parallelism(row, software, dims["tp"]),
        **_data_parallelism(row, software, dims["dp"] * dims["cp"], node),
        **_pipeline(row, software, dims),
    }
    if software.old_megatron and job["attention"] != "unfused" and job.get("recompute") == "selective":
        del job["recompute"]  # it checkpoints only its own attention, and not FlashAttention
    deepspeed_bf16 = software.family == "megatron-deepspeed" and job["precision"] == "bf16"
    if (deepspeed_bf16 or "nanotron" in software.name) and job["zero_stage"] < 2:
        job["bytes_per_parameter"] = {"gradients": 6}  # autograd's 16 bits stay beside their sum in fp32
    if job["precision"] == "fp16":  # loss scaling keeps the gradients in 16 bits
        job["grad_precision"] = "fp16"
    return job | (_expert_parallelism(row, software, model, dims) if "experts" in model else {})


def _dims(row: Row) -> dict[str, int]:
    tp, pp, cp = (size(row, name, 1, quiet=name == "cp") for name in ("tp", "pp", "cp"))
    dp, idle = divmod(size(row, "gpus"), tp * pp * cp)
    if not dp:
        raise InputError(f"tp x pp x cp = {tp * pp * cp} is more than its gpus. Correct one of them.")
    if idle or size(row, "dp", dp, quiet=True) != dp:
        row.warn("gpus is not tp x pp x cp x dp; dp is taken to be as large as fits.")
    seq_len, batch = size(row, "seq_len"), size(row, "global_batch")
    each = -(-batch // dp)
    most = max(MICRO_BATCH_TOKENS * tp * cp // seq_len, 1) if pp == 1 else 1
    micro = min(size(row, "micro_batch", next(n for n in range(most, 0, -1) if each % n == 0)), each)
    if batch % (dp * micro):
        row.warn("global_batch is not a multiple of dp x micro_batch; it is rounded up.")
    batch = -(-batch // (dp * micro)) * dp * micro
    seq_len = -(-seq_len // cp) * cp
    return {"tp": tp, "pp": pp, "cp": cp, "dp": dp} | {
        "seq_len": seq_len,
        "global_batch": batch,
        "micro_batch": micro,
    }


def _model(row: Row, software: Software, split: int) -> dict[str, Any]:
    hidden, heads = size(row, "hidden"), size(row, "heads")
    gated, experts = row.flag("gated_mlp", False), row.count("experts", 0, quiet=True)
    kv_heads = size(row, "kv_heads", heads, quiet=True)
    model: dict[str, Any] = {
        "layers": size(row, "layers"),
        "hidden": hidden,
        "heads": heads,
        "kv_heads": kv_heads,
        "head_dim": size(row, "head_dim", max(hidden // heads, 1), quiet=True),
        "ffn_hidden": size(row, "ffn_hidden", 8 * hidden // 3 if gated else 4 * hidden, quiet=experts > 1),
        "gated_mlp": gated,
        "vocab": size(row, "vocab", 51200),
        "tied_embeddings": row.flag("tied_embeddings", False),
        "window": int(software.number(r"window\D?N")),
        "mtp_layers": int(bool(software.flag("mtp"))),
    }
    if software.flag("lm_head") is False:
        model["vocab"] = 1
    if heads % split or heads % kv_heads or (kv_heads % split and split % kv_heads):
        row.warn("the heads do not split evenly over the GPUs; they are padded.")
        padded = -(-kv_heads // split) * split
        model |= {"kv_heads": padded, "heads": -(-heads // padded) * padded}
    if not gated:  # of GPT's line rather than Llama's
        positions = "none" if model["tied_embeddings"] else "rotary"
        model |= {"norm": "layer", "dropout": software.old_megatron, "positions": positions}
    if experts <= 1 and software.flag(r"^(no_)?parallel_(att|block|layer|mlp|resid|transformer)|^ptb$"):
        model["parallel_mlp"] = True
    if software.flag(r"(^|_)mla(_|$)"):
        model |= {"latent": LATENT, "head_dim": 192, "kv_heads": model["heads"]}
    if experts > 1:
        dense = software.number(r"first_N_layers?_dense") or bool(software.flag("first_layer_dense"))
        model |= {
            "experts": experts,
            "top_k": min(size(row, "top_k", 2), experts),
            "expert_ffn_hidden": size(row, "expert_ffn_hidden", model["ffn_hidden"]),
            "shared_experts": row.count("shared_experts", 0, quiet=True),
            "first_dense_layers": min(int(dense), model["layers"]),
        }
        if software.flag("(moe|experts?)_every_(other|second|2)|alternat.*(moe|dense)"):
            model["dense_layers"] = list(range(0, model["layers"], 2))
        model |= _unlisted(model)
    return model


def _unlisted(model: dict[str, Any]) -> dict[str, Any]:
    """What the table has no columns for, from the preset whose expert layers have the same shape."""
    shape = ("hidden", "heads", "experts", "top_k", "expert_ffn_hidden")
    for preset in MODELS.values():
        if all(preset.get(key) == model[key] for key in shape):
            keys = ["qk_norm", "expert_groups", "groups_per_token"]
            if "latent" in preset and model["kv_heads"] == model["heads"]:
                keys += ["latent", "head_dim"]
            return {key: preset[key] for key in keys if key in preset}
    return {}


def _kernels(row: Row, software: Software, gpu: Gpu) -> dict[str, Any]:
    narrow = re.search(NARROW, row.text("precision", "", quiet=True).lower())
    precision = row.choice("precision", PRECISIONS, "fp8" if narrow else "bf16")
    if precision == "fp8" and software.flag("mxfp8|block_?(wise|scal)"):
        precision = "mxfp8"
    if "fp8" in precision and not gpu.fp8_tflops:
        row.warn(f"{gpu.name} has no known fp8 rate; bf16 is used.")
        precision = "bf16"
    usual = "unfused" if software.year < 2023 or gpu.architecture == "volta" else "fused"
    attention = row.choice("flash_attention", KERNELS, usual)
    if attention == "fused" and (gpu.architecture == "blackwell" or software.flag("cudnn")):
        attention = "cudnn"
    return {"precision": precision, "attention": attention}


def _recomputation(row: Row, software: Software) -> dict[str, Any]:
    recompute = row.choice("recompute", RECOMPUTE, "none", quiet=True)
    if recompute == "none":
        return {}
    word = "(recompute|checkpoint|(^|_)s?ac(?![a-z]))"
    amount = software.number(rf"{word}\D*N") or software.number(rf"N\D*{word}")
    if software.flag(rf"{word}.*(half|every_other)|half.*{word}"):
        amount = 0.5
    elif amount > 1 and software.flag(rf"{word}.*every"):
        amount = 1 / amount
    elif amount > 1:  # a number of layers, in each stage
        amount *= size(row, "pp", 1, quiet=True) / size(row, "layers")
    if 0 < amount < 1 or recompute == "partial":
        return {"recompute": "full", "recompute_share": min(amount, 1) or 0.5}
    if recompute == "selective" and software.flag("norm_and_act"):
        return {"recompute": "elementwise"}
    if recompute == "selective" and (software.pytorch or software.family == "jax" or software.flag("per_op")):
        return {"recompute": "per_op"}
    return {"recompute": recompute}


def _tensor_parallelism(row: Row, software: Software, tp: int) -> dict[str, Any]:
    if tp == 1:
        return {}
    return {
        "sequence_parallel": row.flag("sequence_parallel", not software.old_megatron),
        "overlap_tp": row.flag("overlap_tp", software.family in ("nemo", "jax")),
        "overlap_tp_grads": software.family not in ("megatron-deepspeed", "pytorch", "pytorch-compiled"),
    }


def _data_parallelism(row: Row, software: Software, replicas: int, node: Node) -> dict[str, Any]:
    stage = int(row.choice("zero_stage", ZERO_STAGES, "3" if re.search(SHARDED, software.name) else "1"))
    # Older and simpler engines wait for their data-parallel collectives.
    plain_ddp = stage == 0 and size(row, "pp", 1, quiet=True) == 1
    usual = plain_ddp or not (software.old_megatron or (software.family == "pytorch-fused" and stage < 2))
    keys: dict[str, Any] = {"zero_stage": stage, "overlap_dp": row.flag("overlap_dp", usual)}
    if software.pytorch:  # compiled or not, FSDP reduces in 16 bits unless the trainer asks for more
        wide = re.search(WIDE_GRADIENTS, software.name) or (stage < 2 and not software.under_deepspeed)
        keys["grad_precision"] = "fp32" if wide else "bf16"
    if stage and (software.flag("hsdp|hybrid_shard|shard_group") or "hsdp" in software.name):
        group = int(software.number(r"(hsdp|shard)\D*N")) or node.gpus
        if replicas % group == 0:
            keys["shard_group"] = group
    return keys


def _pipeline(row: Row, software: Software, dims: dict[str, int]) -> dict[str, Any]:
    pp, micro_batches = dims["pp"], dims["global_batch"] // (dims["dp"] * dims["micro_batch"])
    if pp == 1:
        return {}
    deepest = max((size(row, "layers") + 2) // pp, 1)
    interleaves = (pp - 1) / micro_batches > PLAIN_BUBBLE and micro_batches % pp == 0
    usual = min(deepest, 8) if interleaves and software.family != "megatron-deepspeed" else 1
    keys: dict[str, Any] = {"virtual_stages": min(size(row, "virtual_stages", usual), deepest)}
    keys["layers_per_stage"] = "even"  # as the frameworks divide them unless told otherwise
    if software.flag("stages_balanced") or "nanotron" in software.name:
        keys["layers_per_stage"] = "balanced"
    if software.old_megatron:
        keys["overlap_pp"] = False
    if (overlaps := row.flag("overlap_pp", software.flag("overlap_pp|p2p_overlap"), quiet=True)) is not None:
        keys["overlap_pp"] = overlaps
    if software.flag("zero_?bubble|dualpipe|^zb"):
        keys |= {"schedule": "zero_bubble", "overlap_pp": True}
    elif software.flag("gpipe|afab"):
        keys |= {"schedule": "gpipe", "overlap_pp": overlaps is not False}  # no send waits for a reply
    return keys


def _expert_parallelism(
    row: Row, software: Software, model: dict[str, Any], dims: dict[str, int]
) -> dict[str, Any]:
    tp, stage, fine_grained = dims["tp"], dims["tp"] * dims["cp"] * dims["dp"], model["top_k"] > 2
    given = size(row, "ep", 1)
    ep = math.gcd(given, stage, model["experts"])
    if ep != given:
        row.warn("ep does not divide the experts and a stage's GPUs; the largest part that does is taken.")
    etp = int(software.number("^etp=N")) or (1 if fine_grained and ep > 1 else tp)
    deepep = software.flag("deepep|hybrid_?ep|node_limited")
    if deepep is None:
        deepep = software.family == "nemo" and software.year >= DEEPEP_YEAR and fine_grained
    return {
        "ep": ep,
        "etp": math.gcd(etp, stage // ep, model["expert_ffn_hidden"]),
        "overlap_ep": ep > 1 and bool(software.flag("a2a_overlap|ep_overlap|dualpipe")),
        "dispatch": "node_limited" if deepep and ep > 1 else "all_to_all",
    }
