"""Every command, program and scenario in the manual runs, and every link leads somewhere.

Blocks marked `text` hold output. Those marked `console` take minutes, or need other machines or the reader's
own files; of those, the options of each flowmodel command are checked.
"""

import re
import runpy
import shlex
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import pytest

import flowmodel as fm
from flowmodel.cli import commands
from flowmodel.designs.candidates import candidates_of
from flowmodel.designs.design import question_of
from flowmodel.text import read_document

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def command_lines(block):
    return [words for line in block.replace("\\\n", " ").splitlines() if (words := shlex.split(line, True))]


def run_command(words, cli):
    program = Path(words[0]).name
    if program == "flowmodel":
        cli(*words[1:])
    elif program == "python":
        runpy.run_path(words[1], run_name="__main__")
    else:  # CI runs these itself
        assert program == "make", f"No test can run {words}. Mark its block as console."
        subprocess.run([*words, "--dry-run"], cwd=ROOT, check=True, capture_output=True)


def run_scenario(block):
    Path("block.yaml").write_text(block, encoding="utf-8")
    sections = read_document("block.yaml").data
    if "gpus" in sections:
        assert candidates_of(question_of("block.yaml", None))
    elif "fabric" not in sections:
        fm.load("examples/llama70b-study.yaml", sections)
    elif "sweep" in sections:
        assert fm.sweep("block.yaml")["error"].isna().all()
    elif fm.load("block.yaml").workload_kind.name:
        assert fm.run("block.yaml").summary["time_s"] > 0


def check_options(words):
    options = {name for option in commands.commands[words[0]].params for name in option.opts}
    assert {word for word in words if word.startswith("--")} <= options


@each_page
@pytest.mark.filterwarnings("ignore::flowmodel.FlowmodelWarning")
def test_every_block_runs(page, cli, register, examples, tmp_path, few_draws):
    shutil.copytree(examples, tmp_path / "examples")
    variables = {"__name__": "page"}
    for language, block in BLOCK.findall(page.read_text(encoding="utf-8")):
        if language == "python":
            exec(block, variables)
        elif language == "yaml":
            run_scenario(block)
        elif language == "bash":
            for words in command_lines(block):
                run_command(words, cli)
        elif language == "console":
            for line in re.findall(r"^\$ flowmodel (.*)", block, re.MULTILINE):
                check_options(shlex.split(line, True))
        else:
            assert language in ("text", "toml")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text(encoding="utf-8")), re.MULTILINE)
    counts = Counter(re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings)
    return {f"{name}-{again}" if again else name for name, count in counts.items() for again in range(count)}


@each_page
def test_every_link_leads_somewhere(page):
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", BLOCK.sub("", page.read_text(encoding="utf-8"))):
        name, _, anchor = target.partition("#")
        path = page.parent / name if name else page
        assert path.exists(), target
        assert not anchor or anchor in anchors(path), target


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def test_the_reference_pages_are_current():
    for name, text in runpy.run_path(str(ROOT / "docs/reference.py"))["PAGES"].items():
        assert (ROOT / "docs" / name).read_text(encoding="utf-8") == text(), "Run `make reference`."


def test_the_python_reference_explains_every_argument():
    page = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    assert "Annotated" not in page
    entries = re.findall(r"^`([\w.]+)\(([^\n]*)\)`\n(.*?)(?=^#|\Z)", page, re.MULTILINE | re.DOTALL)
    assert len(entries) > 50
    unexplained = [
        f"{name}({argument})"
        for name, signature, text in entries
        for argument in re.findall(r"(?:^|, )\**([a-z_]+)", signature)
        if not re.search(rf"`[\w, ]*\b{argument}\b[^`]*`|arguments are those of", text)
    ]
    assert not unexplained, " ".join(unexplained)
