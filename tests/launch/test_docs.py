"""The docs show what the product does."""

import re
from pathlib import Path

from launch.commands.inspect import show_examples
from launch.stages.order import run_stages
from pipeline.config.load import load_config
from pipeline.shards.dataset import Dataset
from tests.support import preprocessing_in_process

METHODS = (Path(__file__).parents[2] / "docs/reference/methods.md").read_text()


def first_block(language, text):
    return re.search(f"```{language}\n(.*?)```", text, re.DOTALL)[1]


def test_each_methods_example_is_what_inspect_shows(recipe, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("text.jsonl").write_text(first_block("json", METHODS))
    Path("units.txt").write_text("Cape Wrath\nNew Orleans\n")
    given = [word for word in first_block("sh", METHODS).split() if "=" in word]
    if recipe == "cove":
        Path("text.en").write_text("Storms rattled the shutters.\n")
        Path("text.de").write_text("Der Sturm war laut.\n")
        given += ["corpus=text.en", "corpus.parallel=text.de"]
    if recipe == "infersent":
        Path("pairs.tsv").write_text("premise\thypothesis\tlabel\nStorms rattled the shutters.\tAll was calm.\t2\n")
        given += ["corpus=pairs.tsv", "corpus.format=inference"]
    if recipe == "ernie-thu":
        Path("triples.tsv").write_text("cape_wrath\tin\tscotland\nnew_orleans\tin\tlouisiana\n")
        Path("names.tsv").write_text("cape_wrath\tCape Wrath\nnew_orleans\tNew Orleans\n")
        given += ["objective.triples=triples.tsv", "objective.entity_names=names.tsv", "objective.min_links=1"]
    if recipe in ("ernie", "ernie2"):
        given.append("objective.units=units.txt")
    with preprocessing_in_process():
        run = run_stages(load_config(recipe, given), ["preprocess"])
    (section,) = (part for part in METHODS.split("\n## ") if f"`{recipe}`" in part.partition("\n")[0])
    named = re.search(r"`--phase (\d+) --pass (\d+)`", section)
    phase, pass_number = map(int, named.groups()) if named else (1, 0)
    show_examples(str(run), Dataset("train", phase - 1), pass_number, 5, as_json=False)
    assert " ".join(first_block("text", section).split()) in " ".join(capsys.readouterr().out.split())


def anchors_of(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", prose)}


def test_every_link_leads_somewhere():
    root = Path(__file__).parents[2]
    for page in [*root.glob("*.md"), *root.glob("docs/**/*.md")]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors_of(target)), f"{page.name}: {path}#{anchor}"
