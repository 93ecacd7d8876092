"""The HTML report of a design question."""

from collections.abc import Iterator
from functools import partial

from flowmodel import plot
from flowmodel.designs.result import DesignResult
from flowmodel.designs.verdict import percent, usd, watts
from flowmodel.outcome import columns_of
from flowmodel.reports.assumptions import assumptions, flags_of
from flowmodel.reports.page import page, picture, section, tiles
from flowmodel.text import markup

MAX_ROWS = 2000
_PICTURES = {"front": (plot.design_front, plot.design_costs), "stress": (plot.design_risks,)}
_LISTED = (
    "design",
    "network_cost_usd",
    "network_power_w",
    "status",
    "slower_by_share",
    "least_slower_by_share",
)


def design_page(result: DesignResult, title: str | None = None) -> str:
    """Return a page with the choice, the front, the choice's bill, losses and risks, and every design."""
    choice, question, sections = result.choice, result.question, []
    for table, heading, columns, sentences in result.blocks():
        pictures = [picture(partial(drawing, result)) for drawing in _PICTURES.get(table, ())]
        shown = markup.scrolling(markup.table(columns)) + markup.explained(columns) if columns else ""
        more = [_every_design(result)] if table == "designs" else pictures[1:]
        sections.append(
            section(heading, *pictures[:1], shown, markup.bullets(sentences) if sentences else "", *more)
        )
    scenarios = [
        markup.folded(job, markup.scenario(each.to_dict())) for job, each in result.scenarios().items()
    ]
    return page(
        title or f"A fabric for {question.keys.gpus:,} x {question.node.gpu.name}",
        markup.tag("p", result.verdict, "answer"),
        tiles({
            "network cost": usd(choice["network_cost_usd"]),
            "network power": watts(choice["network_power_w"]),
            "slower than ideal": percent(choice["slower_by_share"]),
            "survives the model's error": ("yes" if result.survives else "no") * result.feasible,
        }),
        markup.warnings(result.warnings),
        *sections,
        section("Assumptions", markup.bullets(_assumptions(result))),
        section("The choice as scenarios", *scenarios),
        section("The question", markup.scenario(question.settings.data)),
    )  # fmt: skip


def _every_design(result: DesignResult) -> str:
    rows = result.rows["designs"]
    columns = columns_of(rows[:MAX_ROWS])
    name = f"The {MAX_ROWS:,} cheapest designs" if len(rows) > MAX_ROWS else "Every design"
    return markup.folded(name, markup.scrolling(markup.table({key: columns[key] for key in _LISTED})))


def _assumptions(result: DesignResult) -> Iterator[str]:
    data = result.question.settings.data
    priced = {**data, "prices": data.get("prices") or data.get("catalogue")}
    keys = ["network_cost_usd", *["draws"] * (result.question.keys.seed is None)]
    yield from assumptions(priced, keys, flags_of(result.rows["jobs"]))
    yield (
        "A slowdown is measured against one ideal switch that joins the fastest NICs of the search, with "
        "each job planned for that switch. That of the mix is the jobs' mean, by their weights."
    )
    yield (
        "Bounds hold for the layouts that won on some fabric. The cheaper designs that came "
        "nearest with those were planned anew as well, but the others were not."
    )
    yield "Checkpoints, failures of GPUs, and storage and management networks are left out."
