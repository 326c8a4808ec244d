from pathlib import Path

import pytest

from pipeline import recipes
from pipeline.config.changes import refuse_data_changes, refuse_training_changes
from pipeline.config.load import load_config
from pipeline.config.render import as_yaml, describe_recipe, reference
from pipeline.errors import InputError


def test_layers_win_in_order(tmp_path):
    file = tmp_path / "run.yaml"
    file.write_text("recipe: bert\nmodel: {size: tiny, layers: 3}\ntrain:\n  lr: 1e-2\n  steps: 7\nwandb:\n")
    config = load_config(str(file), ["train.steps=9", "train.optimizer.betas=[0.8, 0.9]"])
    assert (config.model.norm, config.model.width, config.model.layers) == ("post", 128, 3)
    assert (config.train.lr, config.train.steps, config.train.optimizer.betas) == (0.01, 9, (0.8, 0.9))


def test_bert_holds_the_papers_settings():
    config = load_config("bert")
    assert (config.train.steps, config.train.batch_size, config.train.lr) == (1_000_000, 256, 1e-4)
    assert config.train.warmup * config.train.steps == 10_000
    assert not config.train.optimizer.bias_correction


@pytest.mark.parametrize(
    "path", ["*.txt", "[ab]*.txt", "2024-01-01", "1e3", "no", "a: b #c", "{x}.txt", "a=b", "[2020-13-45]"]
)
def test_a_path_stays_text(path):
    config = load_config("bert", [f"corpus={path}", f"output={path}"])
    assert config.corpus[0].path == config.output == str(Path.cwd() / path)


def test_source_keys_reach_every_source():
    config = load_config("bert", ["corpus=[a, {path: b, format: jsonl}]", "corpus.field=body"])
    assert [(source.format, source.field) for source in config.corpus] == [("auto", "body"), ("jsonl", "body")]


def test_a_users_choice_displaces_the_recipes():
    config = load_config("bert", ["tokenizer.pretrained=x", "train.epochs=2", "data.valid=v.txt"])
    assert (config.tokenizer.vocab_size, config.train.steps, config.data.valid_fraction) == (None, None, 0)
    assert load_config("bert", ["objective.kind=mlm"]).objective.kind == "mlm"


@pytest.mark.parametrize(
    ("recipe_name", "overrides", "message"),
    [
        ("brt", [], "neither a recipe .*bert"),
        ("bert", ["train.step=3"], "Unknown key `train.step`. Did you mean `train.steps`"),
        ("bert", ["lr=3"], "Did you mean `train.lr`"),
        ("bert", ["train=3"], "is a section"),
        ("bert", ["b.txt"], "Expected key=value"),
        ("bert", ["train.steps=many"], "train.steps=many is not valid.*integer"),
        ("bert", ["train.lr=nan"], "train.lr=nan is not valid"),
        ("bert", ["train.zero=4"], "train.zero=4 is not valid"),
        ("bert", ["data.passes=0"], "data.passes=0 is not valid.*or 'auto'"),
        ("bert", ["model.size=huge"], "Choose from tiny, mini"),
        ("bert", ["model.heads=5"], "multiple of model.heads"),
        ("bert", ["model.rotary_base=5"], "no effect without model.positions=rotary"),
        ("bert", ["objective.kind=x"], "'mlm_nsp', 'mlm'"),
        ("bert", ["tokenizer.pretrained=x", "tokenizer.vocab_size=500"], "vocab_size has no effect"),
        ("bert", ["train.steps=3", "train.epochs=1"], "exactly one"),
        ("bert", ["data.valid=v", "data.valid_fraction=0.1"], "no effect with data.valid"),
        ("bert", ["data.passes=2", "data.max_passes=3"], "max_passes has no effect"),
        ("bert", ["train.warmup=500", "train.steps=6"], "outlasts"),
        ("bert", ["corpus=s3://bucket/x"], "is a URL"),
        ("bert", ["corpus={path: a, feld: b}"], "`feld` is not a setting of corpus"),
        ("modernbert", ["objective.short_seq_rate=0.2"], "`short_seq_rate` is not a setting of objective.kind=mlm"),
    ],
)
def test_mistakes_are_named(recipe_name, overrides, message):
    with pytest.raises(InputError, match=message):
        load_config(recipe_name, overrides)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("recipe: bert\ntrain: {lr: 1}\ntrain: {steps: 2}\n", "line 3: `train` is given twice"),
        ("recipe: bert\ntrain: [1\n", "line 3"),
        ("seed: 1\n", "names no recipe"),
        ("- a\n", "must hold settings"),
        ("recipe: bert\nmodel: {dropuot: 0}\n", "run.yaml. Did you mean `model.dropout`"),
        ("format_version: 2\nrecipe: bert\n", "format version 2"),
    ],
)
def test_mistakes_in_a_file_are_placed(tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_config(str(tmp_path / "run.yaml"))


def test_every_size_survives_being_written(recipe, tmp_path):
    file = tmp_path / "run.yaml"
    for size in recipes.load(recipe).sizes:
        config = load_config(recipe, [f"model.size={size}", "corpus=a b: 'c'\n#d"])
        file.write_text(as_yaml(config))
        assert load_config(str(file)) == config
        file.write_text(describe_recipe(recipe, []).replace("size: base", f"size: {size}"))
        assert load_config(str(file)) == load_config(recipe, [f"model.size={size}"])


def test_a_runs_own_config_means_the_folder_that_it_is_in(bert_run):
    assert load_config(str(bert_run / "config.yaml")).output == str(bert_run)
    assert load_config(str(bert_run / "config.yaml"), ["output=/elsewhere"]).output == "/elsewhere"


def test_a_size_that_a_resolved_config_would_hide_is_refused(tmp_path):
    (tmp_path / "config.yaml").write_text(as_yaml(load_config("bert")))
    with pytest.raises(InputError, match="cannot take effect"):
        load_config(str(tmp_path / "config.yaml"), ["model.size=tiny"])


def test_changes_that_alter_the_result_are_named():
    before = load_config("bert", ["train.steps=100"])
    free = ["train.steps=200", "train.zero=3", "train.precision=bf16", "train.log_every=3", "launch.processes=4"]
    for refuse, change, named in (
        (refuse_training_changes, "train.lr=0.5", "train.lr: was 0.0001, now 0.5"),
        (refuse_training_changes, "train.steps=50", "train.steps: was 100, now 50"),
        (refuse_training_changes, "model.dropout=0", "model.dropout"),
        (refuse_data_changes, "seed=1", "seed: was 0, now 1"),
        (refuse_data_changes, "objective.mask_rate=0.2", "objective.mask_rate"),
    ):
        with pytest.raises(InputError, match=named) as refusal:
            refuse(before, load_config("bert", [*free, change]))
        assert str(refusal.value).count(": was") == 1


def test_the_reference_is_current():
    page = Path(__file__).parents[2] / "docs" / "config.md"
    assert page.read_text() == reference() + "\n", "run `make docs`"
