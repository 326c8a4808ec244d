"""word2vec, GloVe and doc2vec: their counts, their examples, their losses and their exports."""

import json
import math
import shutil
from collections import Counter
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from gensim.models import KeyedVectors

from launch.commands.verify import verify_run
from launch.stages.export_stage import export
from launch.stages.order import run_stages
from pipeline.config.load import load_config, open_run
from pipeline.errors import InputError
from pipeline.shards.arrow_file import ArrowFile
from pipeline.shards.dataset import TRAIN, VALID
from pipeline.shards.manifest import Manifest
from pipeline.shards.marks import PARAGRAPH
from pipeline.shards.reader import ExampleReader
from pipeline.shards.vectors import load_vectors
from pipeline.shards.word_counts import WordCounts
from preprocess.beam.reduce import Reduction
from preprocess.methods.word_vectors import cooccurrence, counting_stages
from tests.pipeline.sampling import FIRST_ID, examples_of, random_marks, sampler_for, sentences, store_of
from tests.support import (
    TABLES,
    json_lines,
    jsonl,
    make_texts,
    maskwright,
    maskwright_here,
    prepare_here,
    preprocessing_in_process,
    settings,
)
from tests.training import oracle
from training.checkpoints.warm_start import load_initial
from training.data.batch import Batch
from training.inference.load_model import load_trained
from training.methods.word_vectors import document_embeddings
from training.models.build import build_model
from training.planning.trace import Tracer

KEEP_ALL = "objective.subsample=0"


def opened(root):
    run = open_run(root)[1]
    return run, Manifest.of(run)


def stored_examples(root, dataset=TRAIN):
    run, manifest = opened(root)
    reader, parts = ExampleReader(manifest, run, dataset), manifest.dataset(dataset)
    return [reader.read(0, shard, row) for shard, (_, part) in enumerate(parts) for row in range(part.file.rows[0])]


def predictions(extras):
    """Each one's inputs and target."""
    inputs = np.split(np.asarray(extras["input_words"]), np.cumsum(np.asarray(extras["input_counts"])))
    return [(own.tolist(), target) for own, target in zip(inputs, extras["word_target"].tolist(), strict=False)]


def prepare_text(recipe, texts, folder, **changes):
    (folder / "text.jsonl").write_bytes(jsonl(texts))
    changes = {"tokenizer__min_count": 1, "data__valid_fraction": 0} | changes
    return prepare_here(recipe, corpus=folder / "text.jsonl", output=folder / "run", **changes)


def matrix_of(root, dataset=TRAIN):
    """By the words of each cell that training fits."""
    piece, cells = opened(root)[1].load_tokenizer(opened(root)[0]).piece, {}
    for one in stored_examples(root, dataset):
        for place, count in zip(one.target_positions, one.target_values.tolist(), strict=True):
            cell = piece(one.tokens[place ^ 1]), piece(one.tokens[place])
            assert cell not in cells
            cells[cell] = count
    return cells


@pytest.mark.parametrize("kind", ["cbow", "skip_gram"])
def test_offset_k_is_used_with_chance_six_less_k_fifths(kind):
    sampler, offsets = sampler_for("word2vec", 20_000, f"objective.kind={kind}", KEEP_ALL), Counter()
    (example,) = examples_of(sampler, store_of([sentences(20_000)]))
    for inputs, target in predictions(example.extras):
        assert kind == "cbow" or len(inputs) == 1
        offsets.update(word - target for word in inputs)
    expected = {sign * k: (6 - k) / 5 for k in range(1, 6) for sign in (-1, 1)}
    assert {offset: count / 20_000 for offset, count in offsets.items()} == pytest.approx(expected, abs=0.012)


@pytest.mark.parametrize(("name", "setting"), [("word2vec", "objective.window=1"), ("doc2vec", "model.preceding=3")])
def test_windows_are_formed_after_subsampling_and_stay_within_a_line(name, setting):
    store = store_of([random_marks(60, 1, 0.3, 0.4, False, seed) for seed in range(6)])
    lines, dropped = np.cumsum(store.marks.values & PARAGRAPH != 0), 0
    for example in examples_of(sampler_for(name, 128, setting), store):
        kept, expected = example.target_ids.tolist(), []
        for place, word in enumerate(kept):
            near = kept[max(0, place - 3) : place] if name == "doc2vec" else kept[max(0, place - 1) : place + 2]
            inputs = [one for one in near if one != word and lines[one - FIRST_ID] == lines[word - FIRST_ID]]
            expected.append(([0] * (3 - len(inputs)) + inputs if name == "doc2vec" else inputs, word))
        assert predictions(example.extras) == [one for one in expected if one[0]]
        dropped += len(example.tokens) - len(kept)
    assert dropped > 20


def test_only_a_line_longer_than_a_row_is_cut():
    store = store_of([np.concatenate([sentences(length) for length in (5, 9, 4, 40, 3)])])
    assert [len(one.tokens) for one in examples_of(sampler_for("word2vec", 16), store)] == [14, 4, 16, 16, 11]


def test_subsampling_and_negatives_follow_the_counts():
    counts = np.array([0, 0, 0, 0, 0, 90_000, 0, 9_000, 990, 10])
    store = store_of([sentences(80_000)])
    tokens = replace(store.tokens, values=np.tile(np.uint16([5, 6, 7, 8, 9]), 16_000))
    examples = examples_of(sampler_for("word2vec", 512), replace(store, tokens=tokens, word_counts=counts))
    kept = np.bincount(np.concatenate([one.target_ids for one in examples]))[5:] / 16_000
    chances = [math.sqrt(1e-3 / share) + 1e-3 / share for share in (0.9, 0.09, 0.0099)]
    assert kept == pytest.approx([chances[0], 0, chances[1], chances[2], 1], abs=0.01)

    targets, negatives = (np.concatenate([one.extras[key] for one in examples]) for key in ("word_target", "negatives"))
    assert negatives.shape[1] == 5 and (negatives != targets[:, None]).all() and (negatives == -1).any()
    drawn = np.bincount(np.where(negatives < 0, targets[:, None], negatives).ravel()) / negatives.size
    assert drawn == pytest.approx(counts**0.75 / (counts**0.75).sum(), rel=0.1, abs=0.001) and not drawn[6]
    assert WordCounts(counts).keep_chances(np.arange(4, 8), 0).tolist() == [0, 1, 0, 1]


def test_every_known_word_is_kept_or_counted_as_subsampled(corpus, tmp_path):
    root = prepare_here("word2vec", corpus=corpus, output=tmp_path / "run", tokenizer__min_count=20)
    (run, manifest), examples = opened(root), stored_examples(root)
    tokens, unknown = np.concatenate([one.tokens for one in examples]), manifest.load_tokenizer(run).specials.unk
    totals, kept = manifest.totals(TRAIN), sum(len(one.target_ids) for one in examples)
    assert min(kept, totals["subsampled"], (tokens == unknown).sum()) > 300
    assert kept + totals["subsampled"] + (tokens == unknown).sum() == totals["tokens"]
    counts = manifest.shards[0].open(run.shards).word_counts
    assert counts.tolist() == np.bincount(tokens[tokens != unknown], minlength=len(counts)).tolist()


def test_a_word_below_the_least_count_stays_unknown(tmp_path):
    run, manifest = opened(prepare_text("word2vec", ["a b a c", "a b"], tmp_path, tokenizer__min_count=2))
    assert manifest.load_tokenizer(run).decode(manifest.load_tokenizer(run).encode([b"a b c"]).ids) == "a b [UNK]"
    with pytest.raises(InputError, match="No word occurs 4 times"):
        prepare_text("word2vec", ["a b a c", "a b"], tmp_path / "run" / "logs", tokenizer__min_count=4)


@pytest.mark.parametrize(("name", "heads"), [("word2vec", 1), ("doc2vec", 2)])
def test_the_initial_loss_is_ln_2_for_each_word_scored(prepared, name, heads):
    model, batch = oracle.untrained(prepared(name)).model, oracle.whole_batch(prepared(name))
    assert 0.45 / 32 < model.words.abs().max() <= 0.5 / 32
    whole = replace(batch, extras=batch.extras | {"negatives": batch.extras["negatives"].clamp(min=0)})
    count, skipped = model.counts(batch)[model.TERM], int((batch.extras["negatives"] < 0).sum())
    assert model(whole)[model.TERM].loss.item() / count == pytest.approx(heads * 6 * math.log(2))
    assert model(batch)[model.TERM].loss.item() == pytest.approx(heads * (6 * count - skipped) * math.log(2))
    assert skipped


def written_out(model, batch):
    """The loss by its paper's formula, one prediction at a time."""

    def sampled(state, outputs, target, negatives):
        return -F.logsigmoid(outputs[target] @ state) - F.logsigmoid(-outputs[negatives[negatives >= 0]] @ state).sum()

    if model.config.recipe == "glove":
        for place, count in zip(batch.target_indices.tolist(), batch.target_values.tolist(), strict=True):
            i, j = batch.input_ids[place + 1 - 2 * (place % 2)], batch.input_ids[place]
            fitted = model.words[i] @ model.contexts[j] + model.word_biases[i] + model.context_biases[j]
            yield min(1, (count / 100) ** 0.75) * (fitted - math.log(count)) ** 2 / 2
        return
    for row, (inputs, target) in enumerate(predictions(batch.extras)):
        negatives = batch.extras["negatives"][row]
        if model.config.recipe == "word2vec":
            yield sampled(model.words[inputs].mean(0), model.outputs, target, negatives)
            continue
        own = model.documents[model.text_hashes.tolist().index(batch.extras["text_hash"][row])].view(-1, 32)
        if "dm" in model.variants:
            yield sampled(torch.cat([own[0], *model.words[inputs]]), model.dm_outputs, target, negatives)
        if "dbow" in model.variants:
            yield sampled(own[-1], model.dbow_outputs, target, negatives)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *((name, {}) for name in TABLES),
        ("word2vec", {"objective__kind": "skip_gram"}),
        ("doc2vec", {"model__variant": "dm"}),
        ("doc2vec", {"model__variant": "dbow", "model__preceding": None}),
    ],
)
def test_loss_and_gradients_are_those_of_the_formula(prepared, corpus, tmp_path, name, changes):
    root = prepare_here(name, corpus=corpus, output=tmp_path / "run", **changes) if changes else prepared(name)
    model, batch = oracle.untrained(root, randomise=True).model, oracle.whole_batch(root, batch_size=4)
    losses = model(batch)[model.TERM].loss, sum(written_out(model, batch))
    torch.testing.assert_close(*losses, rtol=1e-5, atol=0)
    torch.testing.assert_close(*(torch.autograd.grad(loss, list(model.parameters())) for loss in losses))


def test_a_b_c_gives_one_for_neighbours_and_a_half_beyond(tmp_path):
    half = {("a", "b"): 1, ("b", "c"): 1, ("a", "c"): 0.5}
    assert matrix_of(prepare_text("glove", ["a b c"], tmp_path)) == half | {key[::-1]: x for key, x in half.items()}


def test_cells_are_summed_over_all_shards_without_unknown_words_or_line_ends(tmp_path):
    texts, expected = make_texts(70), Counter()
    lines = [line.lower().translate({ord(mark): f" {mark}" for mark in ".!?"}) for line in "\n".join(texts).split("\n")]
    counts = Counter(" ".join(lines).split())
    for line in ([word for word in line.split() if counts[word] >= 8] for line in lines):
        for distance in range(1, 4):
            for left, right in zip(line, line[distance:], strict=False):
                expected[left, right] += 1 / distance
                expected[right, left] += 1 / distance
    changes = {"tokenizer__min_count": 8, "objective__window": 3, "data__shard_size": "5KB"}
    with (
        mock.patch.object(cooccurrence, "_PAIRS_AT_ONCE", 900),
        mock.patch.object(counting_stages, "Reduction", lambda folder: Reduction(folder, 2000)),
    ):
        root = prepare_text("glove", texts, tmp_path, **changes, data__valid_fraction=0.1)
    training, held_out, manifest = matrix_of(root), matrix_of(root, VALID), opened(root)[1]
    assert len(manifest.shards) > 2 and manifest.unknown_tokens > 100
    assert training | held_out == pytest.approx(expected, rel=1e-6)
    assert training.keys().isdisjoint(held_out) and len(held_out) / len(expected) == pytest.approx(0.1, abs=0.01)


@pytest.mark.parametrize(
    ("file", "column", "figure"), [(0, "word_counts", "miscounted_words"), (1, "cell_counts", "share_of_pairs")]
)
def test_verify_finds_wrong_counts_behind_a_right_hash(prepared, tmp_path, file, column, figure):
    run, manifest = opened(shutil.copytree(prepared("glove"), tmp_path / "run"))
    shards = list(manifest.shards)
    (columns,) = shards[-1].counts[file].read(run.shards)
    wrong = columns | {column: columns[column] + (np.arange(len(columns[column])) == 9)}
    shards[-1].counts[file] = ArrowFile.write(run.shards, "counts/wrong.arrow", [wrong])
    manifest.with_shards(shards).save(run.manifest)
    assert [one["name"] for one in verify_run(run.root)["audit"] if not one["ok"]] == [figure]


def test_lost_counts_are_made_again(prepared, corpus, tmp_path):
    run, manifest = opened(shutil.copytree(prepared("glove"), tmp_path / "run"))
    for file in manifest.shards[1].counts:
        (run.shards / file.path).unlink()
    assert verify_run(prepare_here("glove", corpus=corpus, output=run.root))["fingerprint"] == manifest.fingerprint


@pytest.mark.parametrize("name", ["word2vec", "glove"])
def test_gensim_loads_the_export_and_finds_the_same_means(prepared, tmp_path, name):
    trained = oracle.randomised(prepared(name))
    export(trained, tmp_path / "export")
    theirs, model = KeyedVectors.load_word2vec_format(tmp_path / "export" / "vectors.txt"), trained.model
    table = (model.words + model.contexts if name == "glove" else model.words).detach().numpy()
    ids = trained.tokenizer.encode([word.encode() for word in theirs.index_to_key]).ids
    assert len(ids) > 100 and trained.tokenizer.specials.unk not in ids
    np.testing.assert_allclose(theirs.vectors, table[ids], rtol=1e-5)

    words = [*theirs.index_to_key[5:9], "zzz", theirs.index_to_key[5]]
    again = load_trained(str(tmp_path / "export"))
    vectors = again.model.text_vectors([b"", " ".join(words).upper().encode(), b"zzz [PAD]"], again.tokenizer)
    np.testing.assert_allclose(vectors[1], theirs.get_mean_vector(words, pre_normalize=False), atol=1e-6)
    assert not vectors[[0, 2]].any() and not again.model.text_vectors([b""], again.tokenizer).any()


@pytest.mark.needs("cove")
def test_a_recipe_takes_the_export_as_its_fixed_vectors(prepared, parallel, tmp_path):
    export(oracle.randomised(prepared("word2vec")), tmp_path / "export")
    file = tmp_path / "export" / "vectors.txt"
    run, manifest = opened(prepare_here("cove", **parallel, output=tmp_path / "run", objective__vectors=file))
    theirs = KeyedVectors.load_word2vec_format(file)
    (token,) = manifest.load_tokenizer(run).encode([theirs.index_to_key[3].encode()]).ids
    assert load_vectors(run)[token].tolist() == theirs.vectors[3].tolist()


@pytest.mark.parametrize("name", TABLES)
def test_a_model_goes_on_with_other_text(prepared, tmp_path, name):
    origin = oracle.randomised(prepared(name))
    export(origin, tmp_path / "export")
    (tmp_path / "text.jsonl").write_bytes(jsonl(make_texts(3, seed=30)))
    given = [f"model.init_from={tmp_path}/export", f"corpus={tmp_path}/text.jsonl", f"output={tmp_path}/run"]
    with preprocessing_in_process():
        config, run = open_run(run_stages(load_config(name, given), ["preprocess"]))
    load_initial(model := build_model(config, origin.tokenizer.vocab_size), run)
    assert model.attach_data(Manifest.of(run), run) is None
    assert (
        torch.equal(model.embeddings, origin.model.embeddings) and model.word_counts[origin.model.word_counts > 0].all()
    )
    assert name != "doc2vec" or sorted(model.named_vectors(origin.tokenizer)["documents.txt"][0]) == [
        "doc-0",
        "doc-1",
        "doc-2",
    ]


@pytest.mark.parametrize(("variant", "has_order"), [("dm", True), ("dbow", False)])
def test_only_dm_reads_the_order_of_words(prepared, variant, has_order):
    changes = {"model__variant": variant, "model__preceding": 3 if has_order else None}
    model = oracle.randomised(prepared("doc2vec"), **changes).model
    batch = oracle.whole_batch(prepared("doc2vec"))
    turned = replace(
        batch, extras=batch.extras | {"input_words": batch.extras["input_words"].view(-1, 3).flip(1).ravel()}
    )
    assert (model.loss(turned) != model.loss(batch)) == has_order


def test_a_held_out_document_borrows_no_vector(prepared):
    model = oracle.randomised(prepared("doc2vec")).model
    held_out, training = (Batch.of(stored_examples(prepared("doc2vec"), dataset)) for dataset in (VALID, TRAIN))
    assert not model.target_states(held_out).any() and model.target_states(training).any(1).all()


@pytest.fixture(scope="module")
def topics(tmp_path_factory):
    """A `doc2vec` model of documents that each use 4 of 60 words, and a way to write more like them."""
    folder, draws = tmp_path_factory.mktemp("topics"), np.random.default_rng(0)
    words = [draws.choice(60, 4, replace=False) for _ in range(40)]

    def write(topic):
        return " ".join(f"w{word}" for word in draws.choice(words[topic], 40))

    root = prepare_text("doc2vec", list(map(write, range(40))), folder, objective__subsample=0)
    trained = oracle.untrained(root)
    optimizer = torch.optim.Adam(trained.model.parameters(), 0.02)
    for step in range(60):
        trained.model.loss(oracle.whole_batch(root, step, 20)).backward()
        optimizer.step()
        optimizer.zero_grad()
    export(trained, folder / "export")
    return folder / "export", write


def test_a_new_document_is_fitted_near_its_like_with_all_else_frozen(topics):
    folder, write = topics
    trained, texts = load_trained(str(folder)), [write(topic).encode() for topic in range(40)]
    before = {name: weight.clone() for name, weight in trained.model.state_dict().items()}
    vectors = trained.model.text_vectors([*texts, b"", b"never seen"], trained.tokenizer)
    torch.testing.assert_close(trained.model.state_dict(), before, rtol=0, atol=0)
    assert vectors.shape == (42, 64) and not vectors[40:].any()

    stored = KeyedVectors.load_word2vec_format(folder / "documents.txt")
    nearest = [stored.similar_by_vector(vector.numpy(), 1)[0][0] for vector in vectors[:40]]
    assert nearest == [f"doc-{topic}" for topic in range(40)]
    torch.testing.assert_close(trained.model.text_vectors(texts[7:8], trained.tokenizer)[0], vectors[7])
    with mock.patch.object(document_embeddings, "_WORDS_AT_ONCE", 7):
        torch.testing.assert_close(trained.model.text_vectors(texts[:2], trained.tokenizer), vectors[:2])
    assert not trained.model.text_vectors([b""], trained.tokenizer).any()


def test_plan_sizes_the_tables_for_more_than_its_sample(prepared):
    (run, manifest), layout = opened(prepared("doc2vec")), oracle.one_process(8)
    weights = Tracer(manifest.config, layout, manifest, run, 0, 1000, growth=3).weights
    assert weights.parameters == 1000 * (32 + 4 * 32 + 32) + 3 * manifest.totals(TRAIN)["documents"] * 64


def test_a_document_table_beyond_memory_is_refused(prepared):
    model = oracle.untrained(prepared("doc2vec")).model
    others = sum(weight.numel() for weight in model.parameters() if weight is not model.documents)
    with (
        mock.patch.object(document_embeddings, "count_memory", lambda: (100 * 64 + others) * 28),
        pytest.raises(InputError, match=r"Lower model.width, set model.variant=dbow or dm, or train on at most 100 "),
    ):
        oracle.untrained(prepared("doc2vec"))


@pytest.mark.parametrize(
    ("name", "setting", "message"),
    [
        ("glove", "data.valid=other.txt", "held-out cells"),
        ("glove", "corpus=[{path: a, weight: 1}, {path: b, weight: 2}]", "cannot have weights"),
        ("glove", "phases=[{share: 0.5}, {share: 0.5, objective.window: 2}]", "counts the corpus once"),
        ("glove", "objective.negatives=3", "not a setting of objective.kind=cooccurrence"),
        ("word2vec", "objective.kind=paragraph", "needs model.kind=doc2vec"),
        ("word2vec", "model.layers=2", "model.layers=2 is not valid"),
        ("doc2vec", "model.variant=dbow", "model.preceding has no effect"),
        ("bert", "tokenizer.min_count=2", "no effect without tokenizer.algorithm=words"),
    ],
)
def test_what_cannot_hold_is_refused(name, setting, message):
    with pytest.raises(InputError, match=message):
        load_config(name, [*settings(name, data__valid_fraction=None), setting])


@pytest.mark.long
@pytest.mark.parametrize("name", TABLES)
def test_a_run_serves_every_command_or_says_why_not(prepared, corpus, tmp_path, name):
    run, texts = shutil.copytree(prepared(name), tmp_path / "run"), tmp_path / "texts.jsonl"
    maskwright("run", name, *settings(name, corpus=corpus, output=run))
    texts.write_bytes(jsonl(make_texts(3, seed=20)))
    for number, model in enumerate((run, run / "export")):
        maskwright_here("embed", model, f"corpus={texts}", f"output={tmp_path}/{number}.npy")
    vectors = np.load(tmp_path / "0.npy")
    assert vectors.any(1).all() and np.array_equal(vectors, np.load(tmp_path / "1.npy"))
    (scores,) = json_lines(maskwright_here("evaluate", run, "--json"))
    assert scores["loss"] > 0 and scores["perplexity"] is None
    assert json.loads(maskwright_here("verify", run, "--json").stdout)["checkpoints"] == [10]
    maskwright_here("report", run, f"output={tmp_path}/report.html")
    assert "maskwright embed" in maskwright_here("fill-mask", run, "a [MASK]", status=2).stderr
    assert "maskwright embed" in maskwright_here("generate", run, "a", status=2).stderr
    assert "inspect --json" in maskwright_here("export", run, "--data", status=2).stderr
