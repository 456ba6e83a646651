"""The docs' examples run, and their links and flags exist."""

import re
from functools import partial
from pathlib import Path
from typing import get_origin

import pytest
import typer.main

import privrec
from privrec.cli.main import build_app

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
OTHER_TOOLS_FLAGS = {
    "--cpu-time",
    "--stream",
    "--federation-config",
    "--run-config",
    "--help",
    "--ids",
}


def first_block(page, language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)[1]


@pytest.mark.slow
def test_the_python_example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(privrec, "attack", partial(privrec.attack, models=6))  # for speed
    exec(first_block("python.md", "python"), {})
    lines = capsys.readouterr().out.splitlines()
    assert "ε = 2," in lines[0]
    assert [line.split()[0] for line in lines[2:]] == ["1", "2", "3", "4", "5"]


@pytest.mark.slow
@pytest.mark.long
def test_the_study_example(tmp_path):
    (tmp_path / "study.toml").write_text(first_block("studies.md", "toml"))
    [table] = privrec.study(tmp_path / "study.toml", out=tmp_path / "out").markdown.values()
    assert table.count("±") == 4


def test_every_public_name_exists_and_is_documented():
    for module in (privrec, privrec.models, privrec.strategies):
        for name in module.__all__:
            value = getattr(module, name)
            if not get_origin(value):  # an alias of a type has no name or docstring of its own
                assert value.__name__ == name
                assert value.__doc__ and not value.__doc__.startswith(f"{name}("), name


def test_the_readme_lists_every_page():
    table = (ROOT / "README.md").read_text().partition("\n## Manual\n")[2]
    for page in ROOT.glob("docs/*.md"):
        assert f"(docs/{page.name})" in table


def anchors(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"(?s)```.*?```", "", page.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def flags(command):
    own = {flag for option in command.params for flag in (*option.opts, *option.secondary_opts)}
    return own.union(*map(flags, getattr(command, "commands", {}).values()))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_flags(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), anchor
    text = re.sub(r"(?ms)^flower-super.*?&$|--trusted-entities", "", text)  # Flower's own flags
    named = set(re.findall(r"(?<![\w-])--[a-z][a-z-]+", text))
    assert named <= flags(typer.main.get_command(build_app())) | OTHER_TOOLS_FLAGS


def test_links_from_the_source_to_the_manual():
    kinds = ("privrec/**/*.py", "benchmarks/*.py", "examples/*.*", "experiments/*.toml")
    text = "\n".join(path.read_text() for kind in kinds for path in ROOT.glob(kind))
    links = re.findall(r"\b(docs/[\w-]+\.md)#?([\w-]*)", text)
    assert links
    for path, anchor in links:
        assert (ROOT / path).exists(), path
        assert not anchor or anchor in anchors(ROOT / path), anchor
