"""The settings that differ between a sweep's points although the sweep does not vary them.

A preset, a framework or a kind of fabric brings defaults of its own, and a difference in time may come from
those alone. Some are known only once a point has run, and are in its summary. The others become columns.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from flowmodel.multijob.tenants import Tenancy
from flowmodel.operations.section import OPERATIONS
from flowmodel.scenario import Scenario
from flowmodel.spec import Spec
from flowmodel.units import BytesPerSecond, format_rate

# The summary's keys that hold what was chosen for a point, each with the scenario's key that would choose it.
CHOSEN = {
    "routing": "network.routing",
    "flows_per_pair": "network.flows_per_pair",
    "technology": "network.technology",
    "cluster_gpus": "fabric.gpus",
    "gpus": "fabric.gpus",
    "dp": "job.dp",
    "micro_batches": None,
    "algorithm": "collective.algorithm",
    "protocol": "collective.protocol",
    "channels": "collective.channels",
    "channel_buffer_bytes": "network.channel_buffer",
    "window_bytes": None,
    "placement": "queue.placement",
    "storage_servers": "storage.servers",
    "checkpoint_interval_s": "checkpoint.interval",
    "gpu_cap_w": "power.gpu_cap",
}
_IN_SUMMARY = {*CHOSEN.values(), "fabric.routing", "fabric.flows_per_pair", "node.technology"}


def resolved_settings(scenario: Scenario) -> dict[str, Any]:
    """Return each plain setting by its dotted key, as written or as a preset or a default gave it."""
    design = getattr(scenario.design, "arguments", scenario.design)  # a Fabric has none
    workload = scenario.workload
    sections: dict[str, object] = {
        "node": getattr(design, "node", None),
        "fabric": design,
        "network": scenario.network,
        str(scenario.workload_kind.name): getattr(workload, "spec", workload),
        **{each.key: each.job for each in (workload.tenants if isinstance(workload, Tenancy) else ())},
        **{name: getattr(scenario.operations, name, None) for name in OPERATIONS},
    }
    found = (_flat(spec, name) for name, spec in sections.items() if isinstance(spec, Spec))
    return {key: value for pairs in found for key, value in pairs}


def _flat(spec: Spec, where: str) -> Iterator[tuple[str, Any]]:
    """A preset inside a section, such as a model, is given by its name alone."""
    for name, value in spec:
        key = f"{where}.{name}"
        if name == "name" or key == "fabric.node":
            continue
        if isinstance(value, BytesPerSecond):
            yield (
                key,
                format_rate(value, bits="nic" in name or where == "fabric").replace(" ", "").replace(",", ""),
            )
        elif isinstance(value, Spec):
            yield from [(key, named)] if (named := getattr(value, "name", None)) else _flat(value, key)
        elif isinstance(value, tuple) and value and all(isinstance(each, str) for each in value):
            yield key, f"[{', '.join(value)}]"
        elif isinstance(value, str | int | float | None):  # an unset key differs from a set one
            yield key, value


def differing_defaults(scenarios: Iterable[Scenario], swept: Iterable[str]) -> list[str]:
    """Return the keys that have several values among the scenarios, and that some leave to a default."""
    values, unwritten = defaultdict[str, set[Any]](set), set()
    for scenario in scenarios:
        for key, value in resolved_settings(scenario).items():
            values[key].add(value)
            if written(scenario.settings.data, key) is None:
                unwritten.add(key)
    unwritten -= {*swept, *_IN_SUMMARY}
    return [key for key, seen in values.items() if len(seen) > 1 and key in unwritten]


def written(data: Any, key: str) -> Any:
    """Return what a scenario's own text gives a dotted key, or None."""
    for step in key.split("."):
        data = {str(at): each for at, each in enumerate(data)} if isinstance(data, list) else data
        data = data.get(step) if isinstance(data, Mapping) else None
    return data
