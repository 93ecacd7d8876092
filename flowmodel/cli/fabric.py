"""`flowmodel fabric` describes a fabric, or converts it to another format."""

from __future__ import annotations

import itertools
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from flowmodel.cli.options import check_outputs, echo_json, protect_named_files, scenario_options

if TYPE_CHECKING:
    from flowmodel.fabric import Fabric
    from flowmodel.fabric.analysis.health import Finding
    from flowmodel.scenario import Scenario

_FORMATS = ("cables", "graphml", "json", "ns3", "hpcc", "simai")
_MAX_SHOWN = 20  # findings of one kind


@click.command(short_help="Describe, check or export a fabric.")
@click.argument("name", metavar="NAME-OR-FILE")
@click.option(
    "--out", "--export", metavar="FILE", help="Save it instead: .csv, .graphml, .json, or .txt for ns-3."
)
@click.option("--format", "form", type=click.Choice(_FORMATS), help="Of --out, whatever its ending.")
@scenario_options
def fabric(
    name: str, overrides: dict[str, Any], as_json: bool, out: str | None, form: str | None, force: bool
) -> None:
    """Describe a named system, a kind of fabric, the fabric of a scenario, or a fabric's file.

    A file may be from ibnetdiscover, Slurm, nvidia-smi topo -m, ns-3 or ASTRA-sim, or be GraphML, node-link
    JSON or a table of cables. What looks wrong in its cabling is listed.

    \b
      flowmodel fabric alibaba-hpn --set pods=2
      flowmodel fabric rail_only --set gpus=4096 --set node.nic_rate=800Gb/s
      flowmodel fabric study.yaml --json
      flowmodel fabric ibnetdiscover.out --set node=dgx-h100 --set 'hosts=gpu[001-064]'
      flowmodel fabric study.yaml --out cables.csv
    """
    from flowmodel.fabric.analysis import description, health
    from flowmodel.scenario import load
    from flowmodel.scenario.demand import fitted_design
    from flowmodel.scenario.fabric_section import built
    from flowmodel.topologies.catalog import provenance

    if form and not out:
        raise click.UsageError("--format is that of --out. Add --out FILE.")
    if out:
        check_outputs({out: [Path(out).suffix.lower()]}, force, [name])
    scenario = load(_source(name), _in_sections(overrides))
    with scenario.settings.reading():
        found, technology = built(fitted_design(scenario)), scenario.network.technology
        if out:
            _export(found, scenario, out, form, as_json)
            return
        bill = found.bill(scenario.prices, technology.name if technology else None)
        parts, shape, costs = found.counts(), description.shape(found), description.costs(found, bill)
    findings = health.findings(found) if found.origin else []
    if as_json:
        lists: dict[str, Any] = {"bill_of_materials": [line._asdict() for line in bill.lines]}
        if found.origin:
            lists |= {"file": found.origin.facts, "findings": [each._asdict() for each in findings]}
        echo_json(parts | shape | costs | lists)
        return
    from flowmodel.cli.display import Page
    from flowmodel.overview.tables import bill_for_people

    page = Page()
    page.heading(name)
    if notes := provenance(name):
        page.pairs(notes)
    if found.origin:
        page.pairs(found.origin.facts)
    for title, facts in (("Parts", parts), ("Shape", _for_people(shape)), ("Cost and power", costs)):
        page.heading(title)
        page.pairs(facts)
    if bill.lines:
        page.heading("Bill of materials")
        page.table(bill_for_people(bill.columns()))
    if found.origin:
        page.heading("What looks wrong")
        page.grid(_findings_for_people(findings), (False, False, False))


def _export(found: Fabric, scenario: Scenario, out: str, form: str | None, as_json: bool) -> None:
    from flowmodel.errors import warn
    from flowmodel.formats.fabric_export import write_fabric

    protect_named_files(scenario.settings)
    write_fabric(found, out, form, technology=scenario.network.technology, force=True)
    if scenario.faults.links:
        warn(f"{out} has the fabric as it was built, without the scenario's faults.")
    if as_json:
        echo_json(found.counts())
    else:
        click.echo(
            "Wrote {out}: {gpus:,} GPUs, {switches:,} switches, {cables:,} cables.".format(
                out=out, **found.counts()
            )
        )


def _findings_for_people(findings: list[Finding]) -> list[tuple[str, str, str]]:
    rows = []
    for kind, group in itertools.groupby(findings, lambda finding: finding.kind):
        name, alike = kind.replace("_", " ").replace("nic", "NIC"), list(group)
        rows += [(name, where, detail) for _, where, detail in alike[:_MAX_SHOWN]]
        if len(alike) > _MAX_SHOWN:
            rows.append((name, f"{len(alike) - _MAX_SHOWN:,} more", "--json lists them all"))
    return rows or [("nothing", "", "")]


def _source(name: str) -> str | dict[str, Any]:
    from flowmodel.formats.fabric_file import is_fabric_document
    from flowmodel.topologies.catalog import FABRICS, GENERATORS

    suffix = Path(name).suffix.lower()
    if name not in FABRICS and (kind := name.replace("-", "_")) in GENERATORS:
        return {"fabric": {"kind": kind}}
    if name in FABRICS or not (suffix or os.path.exists(name)):  # noqa: PTH110 - never raises
        return {"fabric": name}
    if suffix in (".yaml", ".yml", ".json") and not is_fabric_document(name):
        return name
    return {"fabric": {"kind": "file", "path": name}}


def _in_sections(overrides: dict[str, Any]) -> dict[str, Any]:
    """Here a key that names no section is the fabric's."""
    from flowmodel.scenario.loading import SECTIONS

    return {
        key if "." in key or key in SECTIONS else f"fabric.{key}": value for key, value in overrides.items()
    }


def _for_people(shape: dict[str, Any]) -> dict[str, Any]:
    """Each figure with its caveat beside it."""
    from flowmodel.units import format_rate

    facts = dict(shape)
    if facts.pop("paths_are", None) == "sampled":
        facts["diameter_hops"] = f"at least {facts['diameter_hops']}"
        facts["mean_path_hops"] = f"about {facts['mean_path_hops']:.3g}, from a sample"
    if kind := facts.pop("bisection_is", None):
        upper, lower = facts["bisection_bytes_per_s"], facts.pop("bisection_lower_bound_bytes_per_s")
        floor = f"; at least {format_rate(lower)}" if lower and kind != "exact" else ""
        facts["bisection_bytes_per_s"] = f"{format_rate(upper)} one way ({kind}{floor})"
    return facts
