"""What figures and terms mean, for a reader who does not know the tool. Pages show these where they occur."""

from collections.abc import Iterable

ANY_PEAK = "the GPUs' dense peak at the job's precision"
# By the key of a summary or of a column.
MEANINGS = {
    "calendar_days": "From the first step to the last, with checkpoints and any failures.",
    "train_days": "The steps alone, with no checkpoints and no failures.",
    "gpu_hours": "The hours for which GPUs are held, summed over the GPUs.",
    "gpu_cost_usd": "The GPU-hours, at the scenario's price for one.",
    "energy_cost_usd": "The energy, at the price of a kilowatt-hour.",
    "energy_mwh": "Of the job's servers, its share of the network, and their cooling.",
    "monthly_energy_mwh": "Of the whole cluster with its cooling, in 30 days.",
    "peak_power_w": "With every GPU of every job busy, cooling included.",
    "building_gpus": "The most GPUs that the building can feed at that peak.",
    "goodput": "The share of the calendar that becomes progress. Checkpoints and failures take the rest.",
    "mttf_s": "Mean time to failure: how long the job runs, on average, before it crashes.",
    "checkpoint_interval_s": "The work done between two checkpoints.",
    "checkpoint_stall_s": "How long training stops for each checkpoint.",
    "tokens_per_s": "Of the whole job, while it runs.",
    "mfu": f"Model FLOPs utilization: the model's arithmetic as a share of {ANY_PEAK}. Attention counts in "
    "full, with no saving for the causal mask. Recomputation does not count.",
    "bottleneck": "The resource of which 10% more would save most time, or else a large pipeline bubble.",
    "lost_to_network_s": "What an infinitely fast network would save, counting the links inside servers too.",
    "p10_time_s": "Hashing and other luck make one run in ten faster than this.",
    "p90_time_s": "Hashing and other luck make one run in ten slower than this.",
    "p99_time_s": "One in a hundred takes longer than this.",
    "busbw_bytes_per_s": "The rate that each GPU's links sustain, as nccl-tests reports it.",
    "algbw_bytes_per_s": "The size divided by the time.",
    "mean_flow_s": "From a flow's start to its end.",
    "max_slowdown": "The greatest of those ratios.",
    "p99_flow_s": "One flow in a hundred takes longer than this.",
    "slowdown": "The time divided by the time that it would take alone on the cluster. 1 is no slowdown.",
    "mean_slowdown": "The mean of each time divided by the time it would take alone. 1 is no slowdown.",
    "p99_slowdown": "One flow in a hundred takes more than this many times as long as it would alone.",
    "mean_completion_s": "From a job's submission to its end.",
    "gpu_utilization": "The share of the cluster's GPU time that jobs hold.",
    "gpu_utilization_while_arriving": "The same share, up to the last job's submission.",
    "network_cost_usd": "The whole cluster's NICs, switches, cables and optics, without its servers.",
    "network_power_w": "That of the whole cluster's network, before cooling.",
    "flows_per_pair": "The connections between two GPUs, each of which may take its own path.",
    "channel_buffer_bytes": "What each of NCCL's channels can have in flight. Above its default of 4 MiB "
    "(4.194 MB), the prediction holds only if NCCL is tuned to match.",
    "memory_bytes": "On the fullest GPU.",
    "launchable": "Whether the training framework accepts these settings as they are.",
    "gpu_measured": "Whether published runs on this GPU stand behind its compute times.",
    "approximate": "Whether an all-to-all was too large to solve pair by pair.",
    "dp": "Data parallelism: the number of copies of the model.",
    "tp_bytes": "TP is tensor parallelism, PP pipeline, DP data, CP context and EP expert parallelism. "
    "Bytes sent are those that all GPUs send in one step, each counted once.",
    "on_links_bytes": "A byte counts once for each link that it crosses, so this exceeds the bytes sent.",
    "utilization": "The bytes that a link carried, as a share of what it could have in that time.",
    "mean_utilization": "A link's bytes as a share of what it could have carried, averaged over the tier.",
}
# By a value that a column or a figure may have: tiers of links, resources and routing schemes.
TERMS = {
    "scale_up": "NVLink or its like, the fast links among the GPUs of one server or rack.",
    "pcie": "The links inside a server, between a GPU and its network card.",
    "nic": "The cables from the servers' network cards to the first switches.",
    "leaf_spine": "The cables from the first tier of switches to the second.",
    "spine_core": "The cables from the second tier of switches to the third.",
    "flops": "The GPUs' rate of arithmetic.",
    "hbm": "The bandwidth of the GPUs' memory.",
    "bubble": "The time in which a pipeline's stages wait for each other.",
    "ecmp": "Each connection is hashed onto one path, so some paths collide.",
    "spray": "Each connection's packets are spread evenly over all paths.",
    "adaptive": "Switches steer packets away from busy links.",
    "weighted": "Packets are spread over all paths, in proportion to their capacity.",
    "disjoint": "Hosts choose paths that do not collide.",
}
PARALLELISM = {"tp": "tensor", "cp": "context", "pp": "pipeline", "dp": "data", "ep": "expert"}
# By a value of `bottleneck`. Any other is one or more tiers of links.
REMEDIES = {
    "flops": "faster arithmetic in the GPUs",
    "hbm": "faster GPU memory",
    "host": "quicker hosts",
    "compute": "faster compute",
    "bubble": "a smaller pipeline bubble, from more micro-batches, fewer stages or virtual stages",
    "cpu_optimizer": "a faster optimizer on the CPUs",
    "slow_gpu": "mending the slow GPUs",
    "latency": "lower latency",
    "channels": "more channels in the collective library",
    "channel_buffer": "a larger buffer for each channel of the collective library",
    "sockets": "faster TCP in the hosts",
    "power_cap": "a higher power cap",
    "storage": "faster storage",
    "scale_up": "faster scale-up links (NVLink or its like)",
}


def terms_in(values: Iterable[object]) -> list[str]:
    """Return the terms among some values, each once. A bottleneck may join several with ` + `."""
    words = (word for value in values if isinstance(value, str) for word in value.split(" + "))
    return [word for word in dict.fromkeys(words) if word in TERMS]
