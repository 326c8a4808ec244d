"""`verify` passes right examples, however few, and names the figure of examples that were made wrong."""

import json
import shutil
from unittest import mock

import numpy as np
import pytest

from launch.commands.verify import show_verification, verify_run
from pipeline.audit import overlap, sample
from pipeline.audit.integrity import audit
from pipeline.audit.sample import Sample, StoredPass
from pipeline.config.load import load_config, open_run
from pipeline.config.objectives import ShiftedObjective
from pipeline.errors import DamagedError, Failure
from pipeline.ragged import Ragged
from pipeline.sampling.build import build_sampler
from pipeline.sampling.pairs import PairSampler
from pipeline.shards.arrow_file import ArrowFile
from pipeline.shards.dataset import TRAIN
from pipeline.shards.manifest import Manifest
from pipeline.shards.reader import ExampleReader
from preprocess.curation import held_out
from tests.pipeline.sampling import MASK, audit_for, random_marks, sampler_for, store_of
from tests.support import PLAIN_VOCABULARY, jsonl, make_texts, prepare_here


def opened(root):
    _, run = open_run(root)
    return run, Manifest.of(run)


def test_every_recipe_passes_in_every_phase(prepared, recipe):
    report, (run, manifest) = verify_run(prepared(recipe)), opened(prepared(recipe))
    assert report["problems"] == []
    datasets = {"train"} if recipe == "glove" else {key for one in manifest.shards for key in one.examples}
    assert {figure["dataset"] for figure in report["audit"]} == datasets

    if recipe == "glove":  # Its cells are checked whole.
        return

    # The audit reads the columns in its own way, and must see what training sees.
    (stored, *_), reader = sample.sample_passes(manifest, run.shards, TRAIN), ExampleReader(manifest, run, TRAIN)
    sampler = build_sampler(manifest.config, manifest.load_tokenizer(run), TRAIN)
    seen = Sample.of([stored], sampler, audit_for(sampler).read_targets)
    examples = [reader.read(0, 0, row) for row in range(len(seen.lengths))]
    inputs = np.where(seen.is_target, seen.shown, seen.tokens)
    read = np.concatenate([one.input_ids for one in examples])
    if recipe == "elmo":  # A backward sentence opens with [SEP], where its plan has [CLS].
        specials = manifest.load_tokenizer(run).specials
        read = np.where(read == specials.sep, specials.cls, read)
    assert inputs.tolist() == read.tolist()
    if not isinstance(manifest.config.objective, ShiftedObjective):
        assert seen.positions[seen.is_target].tolist() == [at for one in examples for at in one.target_positions]


def random_store(lengths, seed=0, sentence_rate=0.15, is_dialogue=False):
    rates = 0.6, sentence_rate, 0.3
    return store_of([random_marks(length, *rates, is_dialogue, seed * 1000 + i) for i, length in enumerate(lengths)])


@pytest.fixture(scope="module")
def stores():
    return {False: random_store([150] * 500), True: random_store([150] * 500, is_dialogue=True)}


def sampler_of(name, *overrides):
    return sampler_for(name, 64, *overrides)


def wrong_figures(store, claimed, maker=None, alter=None, shard="shard"):
    """Of examples that `maker` made and `alter` changed, held to the `claimed` sampler."""
    maker, documents = maker or claimed, np.arange(len(store))
    cuts = maker.cut(store, documents, 0, shard)
    if not len(cuts.ranges):
        return set()
    columns = {"ranges": cuts.ranges, **cuts.labels, **maker.corrupt(maker.lay_out(store, cuts.ranges), 0, shard)}
    if alter:
        alter(columns, store)
    passes = [StoredPass("here", store, documents, columns, shard, 1)]
    figures = audit_for(claimed).pass_figures(passes, claimed)
    return {figure.name for figure in figures if not figure.is_ok}


def test_no_false_alarm_on_few_or_short_documents(recipe):
    if recipe == "glove":
        pytest.skip("None of its figures is left to chance")
    draws, samplers = np.random.default_rng(0), [sampler_of(recipe), sampler_for(recipe, 12)]
    if recipe in ("bert", "bert-wwm", "roberta", "spanbert", "unilm"):
        samplers += [sampler_of(recipe, "objective.max_predictions=3"), sampler_of(recipe, "objective.mask_rate=0.9")]
    if recipe in ("roberta", "ernie"):
        samplers += [sampler_of(recipe, f"objective.masking={masking}") for masking in ("word", "span", "entity")]
    for seed, (count, longest) in enumerate([(1, 2), (1, 300), (2, 5), (3, 40), (150, 4), (60, 90)]):
        store = random_store(draws.integers(1, longest, count), seed, (0.2, 0)[seed == 3], is_dialogue=seed == 5)
        for sampler in samplers:
            assert wrong_figures(store, sampler) == set()


@pytest.mark.parametrize(
    ("recipe_name", "made_with", "figures"),
    [
        ("bert", "objective.mask_rate=0.13", {"mask_rate", "miscounted_examples"}),
        ("bert", "objective.max_predictions=9", {"mask_rate", "miscounted_examples"}),
        ("bert", "objective.masking=ngram", {"span_length", "one_token_spans"}),
        ("bert", "data.seq_len=65", {"overlong_examples"}),
        ("bert-wwm", "objective.masking=token", {"split_units", "span_length"}),
        ("bert-wwm", "objective.mask_rate=0.12", {"mask_rate", "miscounted_examples"}),
        ("roberta", "objective.mask_rate=0.155", {"mask_rate"}),
        ("modernbert", "objective.mask_rate=0.15", {"mask_rate"}),
        ("spanbert", "objective.span_words=3", {"span_length"}),
        ("spanbert", "objective.masking=ngram", {"partly_masked_spans", "spans_from_mid_word", "span_length"}),
        ("ernie", "objective.mask_rate=0.17", {"mask_rate"}),
        ("unilm", "objective.masking=token", {"span_length", "one_token_spans"}),
        ("unilm", "objective.mode_weights=[1,3,0,2]", {"bidirectional", "left_to_right", "right_to_left"}),
        ("unilm", "objective.mode_weights=[2,1,1,0]", {"sequence_to_sequence"}),
        ("xlnet", "objective.mask_rate=0.14", {"miscounted_memories"}),
        ("xlnet", "objective.mask_rate=0.1", {"mask_rate", "miscounted_examples"}),
        ("mass", "objective.fragment_rate=0.45", {"mask_rate", "miscounted_examples"}),
    ],
)
def test_examples_made_with_another_setting_fail(stores, recipe_name, made_with, figures):
    claimed = sampler_of(recipe_name)
    assert wrong_figures(stores[False], claimed) == set()
    assert wrong_figures(stores[False], claimed, sampler_of(recipe_name, made_with)) >= figures


def test_too_many_random_pairs_fail_even_if_the_sampler_is_at_fault(stores):
    class Unfair(PairSampler):
        def cut(self, store, *arguments):
            """The partners match the labels, so that only the balance is wrong."""
            cuts = super().cut(store, *arguments)
            rows = np.flatnonzero(cuts.labels["pair_label"] == 0)
            partners = cuts.ranges.offsets[rows + 1] - 1
            cuts.ranges.values[partners, 0] = (cuts.ranges.values[partners, 0] + 1) % len(store)
            cuts.labels["pair_label"][rows] = 1
            return cuts

    unfair = Unfair(load_config("bert", ["data.seq_len=64"]), PLAIN_VOCABULARY, TRAIN)
    assert wrong_figures(stores[False], sampler_of("bert"), unfair) == {"random_pairs", "random_first_pairs"}
    assert wrong_figures(stores[False], unfair) == {"random_first_pairs"}


def replacing(every, old, new):
    """Changes some of the targets' input ids: the masks, or the others."""

    def alter(columns, _):
        shown = columns["replacements"].values if "replacements" in columns else columns["unmasked"].values[:, 1]
        shown[np.flatnonzero((shown == MASK) == (old == MASK))[::every]] = new

    return alter


def flipping_one_label(columns, _):
    columns["pair_label"][0] ^= 1


def making_dialogues_real(columns, _):
    columns["dialogue_label"][columns["dialogue_label"] == 0] = 1


def moving_a_target_to_cls(columns, _):
    first = columns["target_bits"][0]
    bits = np.unpackbits(first, bitorder="little")
    bits[[bits.argmax(), 0]] = 0, 1
    first[:] = np.packbits(bits, bitorder="little")


def reading_a_token_twice(columns, _):
    ranges = columns["ranges"].values
    row = np.flatnonzero(ranges[:, 1])[0]
    ranges[row, 1:3] = ranges[row, 1] - 1, ranges[row, 2] + 1


@pytest.mark.parametrize(
    ("recipe_name", "alter", "figures"),
    [
        ("bert", replacing(15, MASK, 7), {"masked", "replaced"}),
        ("bert", replacing(1, 7, 7), {"kept", "replaced"}),
        ("bert", replacing(10**6, 7, 60_000), {"unknown_ids"}),
        ("spanbert", replacing(1, 7, MASK), {"masked", "replaced", "kept"}),
        ("mass", replacing(3, 7, MASK), {"masked", "replaced", "kept"}),
        ("xlnet", lambda columns, _: columns["pair_label"].fill(1), {"random_pairs"}),
        ("bert", flipping_one_label, {"mislabelled_pairs"}),
        ("ernie", flipping_one_label, {"mislabelled_pairs"}),
        ("ernie", making_dialogues_real, {"false_dialogues"}),
        ("bert", moving_a_target_to_cls, {"special_targets"}),
        ("gpt2", reading_a_token_twice, {"reads_per_token", "overlong_examples"}),
    ],
)
def test_altered_examples_fail(stores, recipe_name, alter, figures):
    store = stores[alter is making_dialogues_real]
    assert wrong_figures(store, sampler_of(recipe_name), alter=alter) == figures


def test_targets_that_do_not_fit_their_example_are_damage(stores):
    with pytest.raises(DamagedError, match="here: the targets do not fit"):
        wrong_figures(stores[False], sampler_of("bert"), alter=lambda columns, _: columns["target_bits"][0].fill(255))


@pytest.mark.needs("ernie")
def test_a_wrong_phase_is_shown_and_fails_the_command(prepared, tmp_path, capsys):
    run, manifest = opened(shutil.copytree(prepared("ernie"), tmp_path / "run"))
    shards = list(manifest.shards)
    for part in filter(None, (shard.examples.get("train-2") for shard in shards)):
        passes = part.file.read(run.shards)
        for columns in passes:
            shown = columns["replacements"]
            columns["replacements"] = Ragged(np.full_like(shown.values, MASK), shown.offsets)
        part.file = ArrowFile.write(run.shards, f"{part.file.path}.wrong", passes)
    manifest.with_shards(shards).save(run.manifest)
    with pytest.raises(Failure, match=r"in `train-2`, masked is 1 and not 0\.7\d+ to 0\.8") as raised:
        show_verification(run.root, as_json=False)
    assert raised.value.exit_status == 1
    assert "`train`" not in str(raised.value)
    (line,) = (line for line in capsys.readouterr().out.splitlines() if "masked" in line and "WRONG" in line)
    assert line.split()[:3] == ["masked", "1", "0.8002"]


def test_the_sample_is_bounded_and_spread(prepared, monkeypatch):
    monkeypatch.setattr(sample, "MOST_PASSES", 3)
    monkeypatch.setattr(sample, "MOST_TOKENS", 48 * 30)
    run, manifest = opened(prepared("roberta"))
    passes = sample.sample_passes(manifest, run.shards, TRAIN)
    assert len(passes) == 3 and len({one.shard for one in passes}) > 1
    report = verify_run(run.root)
    assert report["problems"] == []
    assert 28 <= report["audit"][0]["count"] <= 33 < report["train"]["examples"]


def test_texts_on_both_sides_are_found_across_shards(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(overlap, "DOCUMENTS_IN_A_PART", 7)
    texts = make_texts(130)
    (tmp_path / "train.jsonl").write_bytes(jsonl(texts[:120], "train"))
    (tmp_path / "valid.jsonl").write_bytes(jsonl([texts[3], *texts[120:], texts[60], texts[119]], "valid"))
    paths = {"corpus": tmp_path / "train.jsonl", "data__valid": tmp_path / "valid.jsonl"}
    no_removals = held_out._Plan(listed=[], checked=np.zeros(0, int), markers=[], held_out=None)
    with mock.patch.object(held_out, "_plan", return_value=no_removals):  # As in shards that kept their copies.
        root = prepare_here("gpt2", output=tmp_path / "run", data__valid_fraction=None, **paths)
    with pytest.raises(Failure, match="the text of 3 of the validation documents"):
        show_verification(root, as_json=True)
    report = json.loads(capsys.readouterr().out)
    assert sorted(report["overlap"]["ids"]) == ["valid-0", "valid-11", "valid-12"]
    assert report["shards"] > 2


def test_removed_documents_are_counted_as_dropped_and_never_used(prepared, tmp_path):
    run, manifest = opened(shutil.copytree(prepared("gpt2"), tmp_path / "run"))
    shard, *others = manifest.shards
    store, part = shard.open(run.shards), shard.examples["train"]
    gone = store.split(shard.held_out_below)["train"][0]
    removed = (np.arange(len(store)) == gone).astype(np.uint8) * 2
    shard.removed = ArrowFile.write(run.shards, "removed.arrow", [{"removed": removed}])
    with pytest.raises(DamagedError, match="removed as a copy"):
        audit(manifest.with_shards([shard, *others]), run.shards, 401)

    sampler = build_sampler(manifest.config, manifest.load_tokenizer(run), TRAIN)
    cuts = sampler.cut(store, shard.open(run.shards).split(shard.held_out_below)["train"], 0, "shard")
    part.file = ArrowFile.write(run.shards, "without.arrow", [{"ranges": cuts.ranges}] * len(part.file.rows))
    part.tokens -= len(store.tokens[gone])
    for counted, message in ((part, "not made from all its text"), (manifest, "count 244 under `documents`")):
        with pytest.raises(DamagedError, match=message):
            audit(manifest.with_shards([shard, *others]), run.shards, 401)
        counted.documents -= 1
    manifest.tokens -= len(store.tokens[gone])
    with pytest.raises(DamagedError, match="count 1 under `near_duplicate`, and the manifest 0"):
        audit(manifest.with_shards([shard, *others]), run.shards, 401)
    manifest.dropped["near_duplicate"] = 1
    assert audit(manifest.with_shards([shard, *others]), run.shards, 401)["documents"] == 244


def test_a_source_or_a_token_that_cannot_be_is_damage(prepared):
    run, manifest = opened(prepared("gpt2"))
    with pytest.raises(DamagedError, match="outside the vocabulary"):
        audit(manifest, run.shards, 50)
    shards = list(manifest.shards)
    shards[0].source = 1
    with pytest.raises(DamagedError, match="source 1"):
        audit(manifest.with_shards(shards), run.shards, 401)
