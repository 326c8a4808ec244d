import re
from pathlib import Path

import pytest

from pipeline import recipes
from pipeline.config.changes import refuse_data_changes, refuse_training_changes
from pipeline.config.load import load_config
from pipeline.config.render import as_yaml, describe_recipe, reference
from pipeline.config.tree import settings_of
from pipeline.errors import InputError
from tests.families import REMOVED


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
    ("recipe_name", "size", "shape", "training", "others"),
    [
        ("bert-wwm", "large", (24, 1024, 16, 30_522), (1_000_000, 256, 1e-4, 10_000), {"objective.masking": "word"}),
        (
            "roberta", "base", (12, 768, 12, 50_265), (125_000, 2048, 5e-4, 10_000),
            {"tokenizer.algorithm": "byte_bpe", "data.seq_len": 512, "model.norm_eps": 1e-5, "model.activation": "gelu"}
            | {"train.clip": 0, "train.optimizer.betas": [0.9, 0.98], "train.optimizer.eps": 1e-6, "phases": []},
        ),
        (
            "spanbert", "large", (24, 1024, 16, 28_996), (2_400_000, 256, 1e-4, 10_000),
            {"tokenizer.lowercase": False, "data.seq_len": 512, "train.optimizer.eps": 1e-8},
        ),
        ("ernie", "base", (12, 768, 12, 18_000), None, {"model.activation": "relu"}),
        (
            "mass", "base", (6, 1024, 8, 60_000), None,
            {"train.lr": 1e-4, "train.schedule": "inverse_sqrt", "train.optimizer.betas": [0.9, 0.98]},
        ),
        ("unilm", "large", (24, 1024, 16, 28_996), (770_000, 330, 3e-5, 40_000), {"model.segments": 6}),
        ("xlnet", "large", (24, 1024, 16, 32_000), (500_000, 8192, 4e-4, 40_000), {"model.memory": 384}),
        (
            "gpt", "base", (12, 768, 12, 40_478), (3_000_000, 64, 2.5e-4, 2000),
            {"data.seq_len": 512, "model.norm": "post", "model.embedding_norm": False, "train.schedule": "cosine"},
        ),
        (
            "gpt2", "xl", (48, 1600, 25, 50_257), None,
            {"data.seq_len": 1024, "model.norm": "pre", "model.position_init_std": 0.01, "train.batch_size": 512},
        ),
        (
            "transformer-xl", "base", (16, 410, 10, 32_768), (200_000, 60, 2.5e-4, 0),
            {"data.seq_len": 150, "model.memory": 150, "model.ffn_width": 2100, "model.activation": "relu"},
        ),
        ("transformer-xl", "large", (18, 1024, 16, 32_768), None, {"data.seq_len": 384, "model.memory": 384}),
        (
            "t-dmca", "base", (5, 512, 8, 32_768), None,
            {"data.seq_len": 11_500, "model.block_size": 256, "model.compression": 3, "model.positions": "sinusoidal"},
        ),
    ],
)  # fmt: skip
def test_recipes_hold_their_papers_settings(recipe_name, size, shape, training, others):
    config = load_config(recipe_name, [f"model.size={size}"])
    model, train = config.model, config.train
    assert (model.layers, model.width, model.heads, config.tokenizer.vocab_size) == shape
    schedule = train.steps, train.batch_size, train.lr, train.warmup * train.steps
    assert training is None or schedule == pytest.approx(training, rel=0.002)
    assert {key: settings_of(config)[key] for key in others} == others


def in_each_phase(config, key):
    return [settings_of(phase)[key] for phase in config.in_phases]


def test_a_recipes_phases():
    bert = load_config("bert")
    assert (bert.phase_shares, in_each_phase(bert, "data.seq_len")) == ([0.9, 0.1], [128, 512])
    assert in_each_phase(bert, "model.max_positions") == [512, 512] and bert.context == 512
    for overrides in (["model.size=tiny"], ["phases=[]"], ["phases=null"]):
        assert in_each_phase(load_config("bert", overrides), "data.seq_len") == [128]


def test_a_users_key_holds_in_every_phase(tmp_path):
    assert in_each_phase(load_config("bert", ["data.seq_len=64"]), "data.seq_len") == [64]
    assert load_config("spanbert", ["objective.kind=mlm_full"]).objective.span_boundary
    file = tmp_path / "run.yaml"
    file.write_text("recipe: bert\ndata: {seq_len: 64}\n")
    assert in_each_phase(load_config(str(file)), "data.seq_len") == [64]
    file.write_text("recipe: gpt\nphases: [{share: 0.5}, {share: 0.5, data: {seq_len: 32}, train.lr: 1e-5}]\n")
    config = load_config(str(file), ["data.seq_len=16"])
    assert (in_each_phase(config, "data.seq_len"), in_each_phase(config, "train.lr")) == ([16, 16], [2.5e-4, 1e-5])


def test_a_users_phases_replace_the_recipes_and_start_from_the_users_keys(tmp_path):
    phases = "phases=[{share: 0.7}, {share: 0.2, data.seq_len: 96}, {share: 0.1, objective: {masking: span}}]"
    config = load_config("bert", [phases, "data.seq_len=32", "objective.span_words=3"])
    assert config.phase_shares == [0.7, 0.2, 0.1] and config.context == 96
    assert in_each_phase(config, "data.seq_len") == [32, 96, 32]
    assert in_each_phase(config, "objective.masking") == ["token", "token", "span"]
    (tmp_path / "run.yaml").write_text(as_yaml(config))
    assert load_config(str(tmp_path / "run.yaml")) == config


@pytest.mark.parametrize(
    ("phases", "message"),
    [
        ("two", "must be a list"),
        ("[0.9, 0.1]", "must be a list"),
        ("{share: 1}", "must be a list"),
        ("[{share: 0.5}, {data.seq_len: 64}]", "Phase 2 needs a `share`"),
        ("[{share: 1}, {share: 0}]", "Phase 2 needs a `share`"),
        ("[{share: true}]", "Phase 1 needs a `share`"),
        ("[{share: 0.5}, {share: 0.4}]", "add up to 0.9"),
        ("[{share: 1, model.width: 64}]", "Phase 1 cannot set `model.width`"),
        ("[{share: 1, objective.kind: mlm}]", "Phase 1 cannot set `objective.kind`"),
        ("[{share: 1, objective.mask_rat: 0.2}]", "in phase 1. Did you mean `objective.mask_rate`"),
        pytest.param(
            "[{share: 1, objective.reverse: false}]",
            "Phase 1: `reverse` is not a setting",
            marks=pytest.mark.needs("xlnet"),
        ),
        ("[{share: 0.5}, {share: 0.5, data.seq_len: 4}]", "Phase 2: data.seq_len=4 is not valid"),
    ],
)
def test_mistakes_in_phases_are_named(phases, message):
    with pytest.raises(InputError, match=message):
        load_config("bert", [f"phases={phases}"])


@pytest.mark.parametrize(
    ("arguments", "message", "remedy"),
    [
        ("bert objective.span_stop=0.3", "span_stop has no effect without", "objective.masking=span"),
        ("roberta objective.span_words=3", "span_words has no effect", "objective.valid_masking=span"),
        ("ernie objective.masking=basic objective.units=x", "masking=entity or phrase", "objective.units=null"),
        ("ernie objective.max_predictions=9", "a coin of its own", "objective.masking=word"),
        ("gpt model.positions=relative model.memory=8", "model.memory needs a stream", "model.memory=0"),
        ("bert model.decoder_layers=2", "needs a decoder", "model.decoder_layers=null"),
        ("xlnet model.adaptive_cutoffs=[100]", "cutoffs needs a causal method", "model.adaptive_cutoffs=[]"),
        ("bert model.block_size=8", "block_size needs a causal method", "model.block_size=null"),
        ("mass model.compression=3", "compression needs a causal method", "model.compression=null"),
        ("xlnet model.local_window=8", "one stream and no decoder", "model.local_window=null"),
        ("mass model.local_window=8", "one stream and no decoder", "model.local_window=null"),
        ("transformer-xl model.relative_segments=true", "pairs of segments", "model.relative_segments=false"),
        ("bert model.segments=1", "have 2 segments", "model.segments=0"),
        ("ernie model.segments=2", "have 4 segments", "model.segments=4"),
        ("unilm model.segments=5", "have 6 segments", "model.segments=6"),
        ("xlnet model.segments=2", "model.segments=0", "model.segments=0"),
        (
            "xlnet model.positions=rotary model.memory=0 model.relative_segments=false",
            "needs model.positions=relative",
            "model.positions=relative",
        ),
        ("mass model.positions=rotary", "learned or sinusoidal", "model.positions=sinusoidal"),
        ("gpt2 objective.isolate_documents=true model.block_size=8", "cannot hold with", "model.block_size=null"),
        ("gpt2 objective.isolate_documents=true model.compression=3", "cannot hold with", "model.compression=null"),
        ("unilm objective.span_boundary=true", "attention masks hide", "objective.span_boundary=false"),
        ("bert model.max_positions=128", "below data.seq_len=512", "data.seq_len=128"),
        ("xlnet data.seq_len=8", "no room for two segments", "data.seq_len=9"),
        ("xlnet objective.reuse_len=508", "no room for two segments", "objective.reuse_len=507"),
        ("xlnet objective.mask_rate=0.0009", "gives no target", "objective.mask_rate=0.001"),
        ("mass objective.fragment_tokens=256", "below data.seq_len", "objective.fragment_tokens=255"),
        ("gpt model.adaptive_cutoffs=[9,40478]", "below the vocabulary's size", "tokenizer.vocab_size=40479"),
        ("mass objective.fragment_tokens=2 objective.fragment_rate=1", "Set one of", "objective.fragment_tokens=null"),
        ("xlnet objective.strand_length=1", "resets with each strand", "objective.strand_length=2"),
        ("modernbert model.layers=1", "without a second layer", "model.local_window=null"),
        ("unilm objective.mode_weights=[0,0,0,0]", "are all 0", "objective.mode_weights=[0,0,0,1]"),
    ],
)
def test_what_a_method_cannot_honour_is_refused_until_it_is_mended(arguments, message, remedy):
    name, *overrides = arguments.split()
    with pytest.raises(InputError, match=message):
        load_config(name, overrides)
    assert load_config(name, [*overrides, remedy]).recipe == name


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
        ("bert", ["objective.kind=x"], "mlm_nsp, mlm,"),
        ("bert", ["tokenizer.pretrained=x", "tokenizer.vocab_size=500"], "vocab_size has no effect"),
        ("bert", ["train.steps=3", "train.epochs=1"], "exactly one"),
        ("bert", ["data.valid=v", "data.valid_fraction=0.1"], "no effect with data.valid"),
        ("bert", ["data.passes=2", "data.max_passes=3"], "max_passes has no effect"),
        ("bert", ["train.warmup=500", "train.steps=6"], "outlasts"),
        ("bert", ["corpus=https://example.org/x"], "must begin s3:// or gs://"),
        ("bert", ["data.dictionary=s3://bucket/x"], "must be a local file"),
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
        ("format_version: 3\nrecipe: bert\n", "format version 3"),
    ],
)
def test_mistakes_in_a_file_are_placed(tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_config(str(tmp_path / "run.yaml"))


def test_every_size_survives_being_written(recipe, tmp_path):
    file = tmp_path / "run.yaml"
    for size in recipes.load(recipe).sizes:
        needed = {"cove": ["corpus.parallel=e"], "infersent": ["corpus.format=inference"]}.get(recipe, [])
        config = load_config(recipe, [f"model.size={size}", "corpus=a b: 'c'\n#d", *needed])
        file.write_text(as_yaml(config))
        assert load_config(str(file)) == config
        file.write_text(re.sub(r" size: \w+", f" size: {size}", describe_recipe(recipe, [])))
        assert load_config(str(file)) == load_config(recipe, [f"model.size={size}"])


def test_a_runs_own_config_means_the_folder_that_it_is_in(bert_run):
    assert load_config(str(bert_run / "config.yaml")).output == str(bert_run)
    assert load_config(str(bert_run / "config.yaml"), ["output=/elsewhere"]).output == "/elsewhere"


def test_a_key_that_every_phase_overrules_is_refused(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text(as_yaml(load_config("bert")).replace("\n  seq_len: 128", "\n  seq_len: 256"))
    with pytest.raises(InputError, match="seq_len=256 has no effect, as every phase sets it"):
        load_config(str(path))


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
        (refuse_data_changes, "phases=[]", "phases: was"),
        (refuse_data_changes, "seed=1", "seed: was 0, now 1"),
        (refuse_data_changes, "objective.mask_rate=0.2", "objective.mask_rate"),
    ):
        with pytest.raises(InputError, match=named) as refusal:
            refuse(before, load_config("bert", [*free, change]))
        assert str(refusal.value).count(": was") == 1


def test_a_phases_split_of_the_sequences_may_change():
    phases = "phases=[{share: 0.9}, {share: 0.1, data.seq_len: 8192%s}]"
    whole, split = (load_config("llama", [phases % more]) for more in ("", ", train.sequence_parallel: 2"))
    assert [phase.train.sequence_parallel for phase in split.in_phases] == [1, 2]
    refuse_data_changes(whole, split)
    refuse_training_changes(whole, split)
    with pytest.raises(InputError, match="phases: was"):
        refuse_data_changes(split, load_config("llama", [phases % ", train.batch_size: 8"]))


@pytest.mark.skipif(bool(REMOVED), reason="The page also has the removed families' settings")
def test_the_reference_is_current():
    page = Path(__file__).parents[2] / "docs/reference/config.md"
    assert page.read_text() == reference() + "\n", "run `make docs`"


@pytest.mark.parametrize(
    ("written", "seconds"),
    [("90", 90), ("45m", 2700), ("1h30m", 5400), ("1.5h", 5400), ("12:00:00", 43_200), ("2-01:00:30", 176_430)],
)
def test_durations_are_read_as_people_and_slurm_write_them(written, seconds):
    assert load_config("bert", [f"train.time_limit={written}"]).train.time_limit == seconds


@pytest.mark.parametrize("written", ["soon", "12:00", "0", "-5", "1h30"])
def test_an_unclear_duration_is_refused(written):
    with pytest.raises(InputError, match=r"train\.time_limit"):
        load_config("bert", [f"train.time_limit={written}"])
