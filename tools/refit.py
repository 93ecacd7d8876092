"""Fits the shipped constants to the shipped measurements, and writes them into data/constants.

    python -m tools.refit [collective] [training] [--held-out] [--dry-run]

It fits the constants whose origin says so. The priors pull on every fit, but it starts from the shipped
values, so after a large change to the model, run it again until they settle.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import click
import numpy as np

from flowmodel.arrays import Floats, Ints
from flowmodel.calibration.fitting import Evidence, Parameter, Ratios, Slopes, held_out, parameters_of
from flowmodel.calibration.kinds import KINDS, kind_named
from flowmodel.calibration.measurements import Case, Kind
from flowmodel.calibration.training_figures import what_ifs
from flowmodel.calibration.validation import (
    Predicted,
    Runs,
    error_tables,
    headline_figures,
    predicted_columns,
    read_runs,
    shipped_table,
    write_predictions,
)
from flowmodel.constants import Constants, definitions
from flowmodel.errors import collected_warnings
from flowmodel.spec import DATA
from flowmodel.text import write_text
from tools.ranges import set_ranges

ROW_WEIGHT = 0.2  # of such a row against the priors, since the rows of one sweep of layouts err together
CONTEXT_SHARE = 1 / 3  # of their usual weight. Such rows miss by factors, for causes that the model lacks
MOST_CASES = 60  # of one source in a fit of single rows. Evenly spaced ones stand for more
WHAT_IF_WEIGHT = 2.0  # of all the what-if ratios of one source. Its core rows weigh about 8
MOST_WHAT_IFS = 20  # of one source


def with_values(toml: str, values: Mapping[str, float]) -> str:
    """The text of a file of constants with new values, and all else as it was."""
    lines, table = [], ""
    for line in toml.splitlines(keepends=True):
        if header := re.match(r"\[([^\]]+)\]", line):
            table = re.sub(r"""["'\s]""", "", header[1])
        if table in values:
            line = re.sub(r"^(value\s*=\s*)[^\s#]+", rf"\g<1>{values[table]!r}", line)
        lines.append(line)
    return "".join(lines)


def _write(values: Mapping[str, float]) -> None:
    for file in {definitions()[name].file for name in values}:
        write_text(DATA / file, with_values((DATA / file).read_text(encoding="utf-8"), values))


def _print_errors(title: str, result: Predicted) -> None:
    click.echo(f"\n{title}")
    for name, value in headline_figures(result).items():
        click.echo(f"  {name:<56} {value:>7.1%}")
    for heading, columns in error_tables(result.runs, result.seconds).items():
        click.echo(f"  By {heading}: rows, mean error, bias, worst")
        for name, rows, mean, bias, worst in zip(*columns.values(), strict=True):
            click.echo(f"    {name:<48} {rows:>5} {mean:>7.1%} {bias:>+7.1%} {worst:>7.1%}")


def _print_values(parameters: list[Parameter], values: Mapping[str, float]) -> None:
    for parameter in parameters:
        value = values[parameter.name]
        near = min(
            abs(parameter.position(value) - parameter.position(end))
            for end in (parameter.low, parameter.high)
        )
        note = "  at a bound" if near < 0.01 else ""
        click.echo(f"  {parameter.name:<52} {value:<10.4g} prior {parameter.prior:.4g}{note}")


def fitted_to(kind: Kind) -> list[Parameter]:
    """Return the constants that are fitted to a kind's shipped table."""
    origin = f"Fitted to {shipped_table(kind.name).name}"
    return parameters_of(
        {name: each for name, each in definitions().items() if each.origin.startswith(origin)}
    )


def _what_if_ratios(runs: Runs) -> Ratios:
    """A sample of each source's what-if ratios, which are sound whatever the rows' tier."""
    rows, bases = what_ifs(runs.sheet.rows, runs.evidence.measured)
    sources, weight = np.array(runs.sources)[rows], np.zeros(len(rows))
    for source in set(sources):
        kept = _evenly(np.flatnonzero(sources == source), MOST_WHAT_IFS)
        weight[kept] = WHAT_IF_WEIGHT / len(kept)
    return Ratios(rows[weight > 0], bases[weight > 0], weight[weight > 0])


def _evenly(rows: Ints, most: int) -> Ints:
    return rows[:: -(-len(rows) // most)]


def _quick_evidence(runs: Runs, constants: Constants) -> Evidence:
    """A sample of the rows, each by its rough predictor, scaled to be exact under `constants`."""
    evidence = runs.evidence
    if not any(case.rough for case in runs.cases):
        return evidence
    sources, weight = np.array(runs.sources), np.zeros(len(runs.sources))
    for source in set(runs.sources):
        own = np.flatnonzero(sources == source)
        kept = _evenly(own, MOST_CASES if runs.core[own].any() else MOST_CASES // 4)
        weight[kept] = evidence.weight[kept] * evidence.weight[own].sum() / evidence.weight[kept].sum()

    def scaled(case: Case) -> Case:
        rough = case.rough or case.predict
        scale = case.seconds(constants) / rough(constants)
        return replace(case, predict=lambda under: scale * rough(under))

    ratios, needed = _what_if_ratios(runs), weight > 0
    needed[ratios.rows] = needed[ratios.bases] = True
    cases = [(case.indices, scaled(case).seconds) for case in runs.cases if needed[case.indices].any()]
    weight *= ROW_WEIGHT * np.where(runs.core, 1.0, CONTEXT_SHARE)
    return replace(evidence, cases=cases, weight=weight, ratios=ratios)


def _left_out(runs: Runs, by_source: Mapping[str, Constants]) -> Predicted:
    """Each row under the constants of the fit that left out its source."""
    columns: dict[str, Floats] = {}
    for source, constants in by_source.items():
        own = np.array(runs.sources) == source
        cases = [case for case in runs.cases if own[case.indices].any()]
        for name, values in predicted_columns(replace(runs, cases=cases), constants).columns.items():
            columns.setdefault(name, np.full(len(own), np.nan))[own] = values[own]
    return Predicted(runs, columns)


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(KINDS))
@click.option("--held-out", "hold_out", is_flag=True, help="Also leave out each source, and set the ranges.")
@click.option("--out", metavar="FOLDER", help="Write the left-out predictions there.")
@click.option("--dry-run", is_flag=True, help="Write nothing.")
def main(names: tuple[str, ...], hold_out: bool, dry_run: bool, out: str | None) -> None:
    constants = Constants.shipped()
    for kind in map(kind_named, names or KINDS):
        if not (parameters := fitted_to(kind)):
            continue
        with collected_warnings():
            runs = read_runs(shipped_table(kind.name), [kind])
            evidence = _quick_evidence(runs, constants)
            slopes = Slopes(evidence, constants, parameters)
            fitted = slopes.fit(evidence, corrections=2)
            values = {p.name: min(max(float(f"{fitted[p.name]:.4g}"), p.low), p.high) for p in parameters}
            constants = constants.replace(values)
            click.echo(f"\n{len(values)} constants fitted to {shipped_table(kind.name).name}")
            _print_values(parameters, values)
            if not dry_run:
                _write(values)
            if hold_out:
                ranges, result = set_ranges(_left_out(runs, held_out(evidence, slopes, runs.sources)))
                _print_errors(f"Each source left out, with the ranges {ranges}", result)
                if not dry_run:
                    _write(ranges)
                if out:
                    Path(out).mkdir(parents=True, exist_ok=True)
                    write_predictions(Path(out, f"{kind.name}.csv"), [result])


if __name__ == "__main__":
    main()
