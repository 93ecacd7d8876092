"""Writes the manual's three reference pages from the code. A test fails while any is out of date."""

import inspect
import json
import re
import textwrap
from pathlib import Path

import click

import flowmodel as fm
from flowmodel.cli import commands
from flowmodel.cli.examples import EXAMPLES
from flowmodel.designs.schema import design_keys
from flowmodel.scenario.json_schema import RATES, SIZES, TIMES
from flowmodel.scenario.schema import scenario_schema
from flowmodel.training.framework import FRAMEWORKS, Framework
from flowmodel.training.launchable import FEATURES

DOCS = Path(__file__).parent
MODULES = {
    "topologies": "Each function but `named` builds one [kind of fabric](fabrics.md), and returns a "
    "`Fabric`. It takes that kind's scenario keys as keyword arguments.",
    "plot": "Each function draws on the matplotlib axes `ax`, or on a new figure if none is given, and "
    "returns the axes. [What-if studies](what-if.md) shows them at work.",
    "extend": "These are the classes and helpers that [extensions](extending.md#extensions) take and return.",
}
METHODS = {
    "Fabric": [
        "incidence",
        "link_names",
        "describe",
        "bill_of_materials",
        "findings",
        "from_networkx",
        "to_networkx",
    ],
    "Result": ["load_over_time"],
    "DesignResult": ["scenarios", "write_scenarios", "to_dict"],
    "Scenario": ["to_dict"],
    "ClusterState": ["shares", "type_gpus", "is_compact"],
    "QueueSimulator": ["start", "preempt", "assign", "decline", "set_factor", "wake"],
    "Group": [],
    "Node": [],
    "Wiring": ["switches", "connect", "forward", "fabric"],
}
# These are aliases made with Annotated, which can have no docstring of their own.
KEY_TYPES = {
    "Count": "a whole number, 1 or more",
    "Duration": "a time such as `10ms`, which the function gets in seconds",
    "FilePath": "a path from the scenario's folder, which the function gets as a `Path`",
    "Positive": "a number above 0",
    "Rate": "a rate such as `400Gb/s`, which the function gets in bytes per second",
    "Size": "a size such as `1GiB`, which the function gets in bytes",
}
QUANTITIES = {"a rate": RATES, "a size": SIZES, "a time": TIMES, "true or false": [True, False]}
EVERY_KIND = "fabric, every generator"
SHARED_OPTIONS = ("overrides", "as_json", "force")
NOTICE = "`make reference` writes this page from the code."


def page(*paragraphs):
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def table(header, rows):
    cells = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "/") for cell in row) + " |" for row in cells)


def link(heading, label=None, name=""):
    anchor = re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
    return f"[{label or heading}]({name}#{anchor})"


def public(module):
    return [(name, getattr(module, name)) for name in module.__all__ if not name.startswith("_")]


def methods(kind):
    """A class's public methods. Those in METHODS also have some that only flowmodel uses."""
    names = METHODS.get(kind.__name__, [name for name in vars(kind) if not name.startswith("_")])
    return [(name, getattr(kind, name)) for name in names if callable(getattr(kind, name))]


def signature(function):
    parameters = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]
    return str(inspect.Signature(parameters))


def markdown(docstring):
    """A docstring, with its Google-style sections as lists and its doctest as a block."""
    paragraphs = []
    for paragraph in docstring.split("\n\n"):
        title, _, body = paragraph.partition("\n")
        if title in ("Args:", "Attributes:", "Raises:"):
            items = (" ".join(item.split()) for item in re.split(r"\n(?=\S)", textwrap.dedent(body)))
            lines = (re.sub(r"^([^:]+):", r"- `\1`:", item) for item in items)
            paragraph = f"**{title.replace('Args', 'Arguments')}**\n\n" + "\n".join(lines)
        elif title == "Returns:":
            paragraph = f"**Returns:** {' '.join(body.split())}"
        elif title.startswith(">>>"):
            paragraph = f"```text\n{paragraph}\n```"
        paragraphs.append(paragraph)
    return "\n\n".join(paragraphs)


def entry(name, value, level=3):
    heading = f"{'#' * level} {name}"
    if name in KEY_TYPES:
        return [heading, f"The annotation for a key of your own fabric that is {KEY_TYPES[name]}."]
    if hasattr(value, "keys") and inspect.isfunction(value):
        keys = link(f"fabric, kind {name}", "keys", "scenario-keys.md")
        return [heading, f"`{name}(**keys)`, with these {keys}.", markdown(inspect.getdoc(value))]
    called = not inspect.isclass(value) or value is fm.CostModel
    lines = [heading, called and f"`{name}{signature(value)}`", markdown(inspect.getdoc(value))]
    for key, method in methods(value) if inspect.isclass(value) else ():
        lines += entry(f"{name}.{key}", method, level + 1)
    return lines


def api():
    names = [(name, value) for name, value in public(fm) if name not in MODULES]
    lines = [
        "# Python reference",
        "This page lists every public name, with its arguments and its result. Public names keep working in "
        f"later releases, and all other modules are internal. {NOTICE}",
        "Use `import flowmodel as fm`. An argument called `scenario` may be the path of a file, a mapping or "
        "a loaded `Scenario`. Numbers are in bytes, seconds and bytes per second.",
        "## flowmodel",
        ", ".join(link(name) for name, _ in names) + ".",
        *(line for name, value in names for line in entry(name, value)),
    ]
    for module, introduction in MODULES.items():
        lines += [f"## flowmodel.{module}", introduction]
        lines += [line for name, value in public(getattr(fm, module)) for line in entry(name, value)]
    return page(*lines)


def mappings(schema, path=""):
    """Each mapping of the schema: its dotted key, and the schemas of its own keys."""
    if "items" in schema:
        yield from mappings(schema["items"], f"{path}.N")
    if isinstance(schema.get("additionalProperties"), dict):
        yield from mappings(schema["additionalProperties"], f"{path}.NAME")
    if keys := schema.get("properties"):
        yield path, keys
    for case in schema.get("allOf", ()):
        if kind := case["if"].get("properties", {}).get("kind", {}).get("const"):
            own = case["then"]["properties"]
            yield f"{path}, kind {kind}", {name: own[name] for name in own if name not in keys}
    for name, value in (keys or {}).items():
        yield from mappings(value, f"{path}.{name}".lstrip("."))


def key_row(name, schema):
    offered = schema.get("examples", []) if name != "preset" else []
    quantity = next((kind for kind, examples in QUANTITIES.items() if offered == examples), None)
    default = json.dumps(schema["default"]).strip('"') if "default" in schema else ""
    values = quantity or ", ".join(f"`{value}`" for value in offered if value is not None)
    return f"`{name}`", default and f"`{default}`", schema.get("description", ""), values


def key_tables():
    """Each mapping's rows by key. The keys that all generators share come first, and then those of a Clos."""
    found = {
        path: {name: key_row(name, schema) for name, schema in keys.items()}
        for path, keys in mappings(scenario_schema())
    }
    kinds = [rows for path, rows in found.items() if ", kind " in path and not path.endswith(" file")]
    shared = {name: row for name, row in kinds[0].items() if all(each.get(name) == row for each in kinds)}
    tables = {}
    for path, rows in found.items():
        tables[path] = rows
        if path == "fabric":
            tables |= {EVERY_KIND: shared, "fabric, kind clos": {}}
    return tables


def likeness(rows, earlier):
    """How many rows are saved by referring to an earlier table, less a price for each key that it adds."""
    return sum(rows.get(name) == row for name, row in earlier.items()) - 3 * len(earlier.keys() - rows.keys())


def lacked_features():
    rows = [
        (
            f"`{name}`",
            feature.words,
            ", ".join(each for each in FRAMEWORKS if name in Framework.of(each).lacks),
        )
        for name, feature in FEATURES.items()
    ]
    return [
        "## Features that frameworks lack",
        "These are the entries that `job.framework.lacks` takes.",
        table(["Entry", "A job that has", "Cannot be launched by"], rows),
    ]


def design_file():
    lines = ["## Design files", "These are the keys of a question for [`flowmodel design`](design.md)."]
    for path, keys in mappings(design_keys()):
        rows = [key_row(name, schema) for name, schema in keys.items()]
        lines += [path and f"### design file, {path}", table(["Key", "Default", "Meaning", "Takes"], rows)]
    return lines


def scenario_keys():
    tables, shown, lines = key_tables(), {}, []
    for path, rows in tables.items():
        like = max(shown, key=lambda each: likeness(rows, shown[each]), default=None)
        shown[path], reference = rows, ""
        if like is not None and likeness(rows, shown[like]) > 1:
            lacking = ", ".join(f"`{name}`" for name in shown[like] if name not in rows)
            rows = {name: row for name, row in rows.items() if shown[like].get(name) != row}
            if not rows and path.count(".") > 1:
                continue
            reference = f"This takes the keys of {link(like)}{f', except {lacking}' * bool(lacking)}."
            reference += " These are added or differ:" * bool(rows)
        level = "###" if re.search(r"[.,]", path) else "##"
        lines += [f"{level} {path or 'Top level'}", reference]
        lines += [table(["Key", "Default", "Meaning", "Takes"], rows.values())] * bool(rows)
    return page(
        "# Scenario keys",
        f"This page lists every key that a [scenario](scenarios.md) takes. {NOTICE}",
        "In a heading, N stands for a place in a list and NAME for a name of your own. A key that shows no "
        "default is required, or has the default that its meaning gives, or is off until you set it. A "
        "preset replaces the defaults shown here. Rates, sizes and times are written with "
        "[units](scenarios.md#units), and 50GB/s is 400Gb/s.",
        "Sections: " + ", ".join(link(name) for name in tables[""] if name in tables) + ".",
        *lines,
        *lacked_features(),
        *design_file(),
    )


def option_row(command, option):
    flags, text = option.get_help_record(click.Context(command))
    return f"`{flags}`", " ".join(text.split())


def command_entry(name, command):
    options = [each for each in command.params if isinstance(each, click.Option) and not each.hidden]
    shared = [f"`{each.opts[0]}`" for each in options if each.name in SHARED_OPTIONS]
    rows = [option_row(command, each) for each in options if each.name not in SHARED_OPTIONS]
    usage = " ".join(command.collect_usage_pieces(click.Context(command)))
    examples = "".join(f"$ flowmodel {name} {arguments}\n" for arguments in EXAMPLES[name])
    return [
        f"## {name}",
        f"`flowmodel {name} {usage}`",
        inspect.cleandoc(command.help).partition("\n\n\b")[0],  # what follows that mark is more examples
        rows and table(["Option", "Meaning"], rows),
        shared and f"{link('Shared options')}: {', '.join(shared)}.",
        f"```console\n{examples}```",
    ]


def command_line():
    listed, run = commands.commands.items(), commands.commands["run"]
    shared = [option_row(run, each) for each in run.params if each.name in SHARED_OPTIONS]
    statuses = {
        "0": "The command succeeded. A sweep may still have failed points, which it counts in a warning.",
        "1": "The machine ran out of memory.",
        "2": "The input was bad, a file could not be written, or a Dask scheduler could not be reached.",
        "3": "No design meets the question. `flowmodel design` has shown the closest.",
        "130": "A sweep or a design was interrupted. `--resume` continues it.",
    }
    return page(
        "# Commands",
        "This page lists every command and its options, as `flowmodel COMMAND --help` does. "
        f"`python -m flowmodel` is the same program. {NOTICE}",
        table(["Command", "Purpose"], [(link(name), command.short_help) for name, command in listed]),
        "## Shared options",
        table(["Option", "Meaning"], shared),
        "The value of `--set` is read as YAML. `--json` prints strict JSON, with null for a number that is "
        "not finite. Without `--force`, no command overwrites a file.",
        "## Output and exit status",
        "Results go to standard output. Progress, warnings and errors go to standard error.",
        table(["Status", "Meaning"], statuses.items()),
        *(line for name, command in listed for line in command_entry(name, command)),
    )


PAGES = {"api.md": api, "commands.md": command_line, "scenario-keys.md": scenario_keys}

if __name__ == "__main__":
    for name, text in PAGES.items():
        (DOCS / name).write_text(text(), encoding="utf-8")
