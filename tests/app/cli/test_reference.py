"""docs/ lists the whole public surface."""

import json
import re
from pathlib import Path

import msgspec
import typer.main

import taillens as package
from taillens.base.config import Config
from taillens.cli import app
from taillens.server.monitoring import Monitor
from taillens_data.recordings import FOLDER

ROOT = Path(__file__).parents[3]


def words_in(*pages):
    text = "\n".join(page.read_text(encoding="utf-8") for page in pages)
    return text, set(re.findall(r"[\w-]+", text))


REFERENCE, REFERENCE_WORDS = words_in(ROOT / "docs" / "reference.md")
_, MANUAL_WORDS = words_in(*(ROOT / "docs").glob("*.md"))


def commands(command, name):
    children = getattr(command, "commands", None)
    if not children:
        yield name, command
    for word, child in (children or {}).items():
        yield from commands(child, f"{name} {word}")


def test_every_command_and_flag_is_documented():
    found = dict(commands(typer.main.get_command(app), "taillens"))
    assert "taillens runs list" in found
    assert [name for name in found if f"`{name}" not in REFERENCE] == []
    flags = {
        flag for command in found.values() for each in command.params for flag in each.opts if flag[0] == "-"
    }
    assert flags - MANUAL_WORDS == set()


def test_the_python_api_and_the_reports_keys_are_documented(taillens):
    keys = json.loads(taillens("diagnose", FOLDER / "kv-pressure", "--json").out)
    assert {*package.__all__, *keys} - REFERENCE_WORDS == set()


def test_every_setting_and_server_metric_is_documented():
    settings = msgspec.to_builtins(Config())
    names = {
        name for key, value in settings.items() for name in (value if isinstance(value, dict) else [key])
    }
    metrics = {each.name for each in Monitor().registry.collect() if each.name.startswith("taillens")}
    assert (names | metrics) - {word.removesuffix("_total") for word in MANUAL_WORDS} == set()


def test_the_readme_links_every_page():
    linked = set(re.findall(r"\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text(encoding="utf-8")))
    assert linked == {page.name for page in (ROOT / "docs").glob("*.md")}


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.S)


def test_every_link_leads_to_a_file_and_its_heading():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("[!.]*/README.md")]
    links = [
        (page, *each)
        for page in pages
        for each in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page))
    ]
    assert len(links) > len(pages)
    broken = []
    for page, path, anchor in links:
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []
