"""`flowmodel init` writes a starter scenario."""

import shlex

import click

from flowmodel.cli.options import force_option
from flowmodel.errors import InputError


@click.command(short_help="Write a starter scenario.")
@click.argument("file")
@click.option("--design", is_flag=True, help="Write a question for `flowmodel design` instead.")
@force_option
def init(file: str, design: bool, force: bool) -> None:
    """Write a commented starter scenario, with a small sweep, to FILE."""
    from flowmodel.spec import DATA
    from flowmodel.text import check_output, read_text, write_text

    if file.lower().endswith(".json"):
        raise InputError("The starter is YAML, with comments. Give a name that ends in .yaml.", place=file)
    check_output(file, force)
    write_text(file, read_text(DATA / ("starter_design.yaml" if design else "starter.yaml")))
    click.echo(f"Wrote {file}. Next:")
    if design:
        click.echo(f"  flowmodel design {shlex.quote(file)} --report design.html")
        return
    click.echo(f"  flowmodel run {shlex.quote(file)}")
    click.echo(f"  flowmodel sweep {shlex.quote(file)}")
