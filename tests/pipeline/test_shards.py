import gzip
import json
from itertools import islice

import pyarrow as pa
import pytest

from launch.commands.verify import verify_run
from pipeline import recipes
from pipeline.audit.integrity import audit
from pipeline.config.load import open_run
from pipeline.config.objectives import ShiftedObjective
from pipeline.errors import DamagedError, InputError
from pipeline.io.storage import staged
from pipeline.sampling.example import NO_LABEL
from pipeline.shards.arrow_file import ArrowFile
from pipeline.shards.dataset import TRAIN, Dataset
from pipeline.shards.manifest import Manifest
from pipeline.shards.reader import ExampleReader
from tests.families import REMOVED
from tests.support import jsonl, make_texts, prepare_here


def opened(root):
    _, run = open_run(root)
    return run, Manifest.of(run)


def test_plain_arrow_reads_the_documented_columns(prepared):
    run, manifest = opened(prepared("bert"))
    shard = manifest.shards[0]
    store = pa.ipc.open_file(run.shards / shard.store.path).read_all()
    examples = pa.ipc.open_file(run.shards / shard.examples["train"].file.path)
    store.validate(full=True)
    assert {field.name: str(field.type) for field in store.schema} == {
        "id": "string",
        "bytes": "uint32",
        "text_hash": "uint64",
        "tokens": "list<item: uint16>",
    }
    marks = pa.ipc.open_file(run.shards / shard.units.path).read_all()
    assert {field.name: str(field.type) for field in marks.schema} == {"marks": "list<item: uint8>"}
    assert list(map(len, marks["marks"])) == list(map(len, store["tokens"]))
    assert {field.name: str(field.type) for field in examples.schema} == {
        "ranges": "list<item: fixed_size_list<item: uint32>[4]>",
        "pair_label": "uint8",
        "target_bits": "list<item: uint8>",
        "replacements": "list<item: uint16>",
    }
    assert store.schema.metadata == examples.schema.metadata == {b"format_version": b"1"}
    stored = examples.get_batch(1).to_pylist()[3]
    a, b = (store["tokens"][row].as_py()[start : start + length] for row, start, length, _ in stored["ranges"])
    example = ExampleReader(manifest, run, TRAIN).read(1, 0, 3)
    assert example.tokens.tolist() == [2, *a, 3, *b, 3]
    assert example.input_ids[example.target_positions].tolist() == stored["replacements"]


def read_passes(root, numbers):
    """For each pass, the tokens of some rows, and what is predicted and shown in them."""
    run, manifest = opened(root)
    reader = ExampleReader(manifest, run, TRAIN)
    passes = [[reader.read(number, 0, row) for row in range(12)] for number in numbers]
    tokens = [tuple(one.tokens.tobytes() for one in examples) for examples in passes]
    return tokens, [tuple(one.target_positions.tobytes() + one.input_ids.tobytes() for one in rows) for rows in passes]


def test_passes_beyond_the_stored_ones_reuse_cuts_with_fresh_masks(prepared, recipe):
    (first, second, third, fifth), masks = read_passes(prepared(recipe), (0, 1, 2, 4))
    assert first == third == fifth
    if recipe == "glove":  # Nothing about a cell is drawn.
        assert first == second and len(set(masks)) == 1
        return
    assert (first == second) == (recipe in ("mass", "t-dmca", "siatl", "cove"))  # Their cuts leave nothing to chance.
    is_causal = isinstance(opened(prepared(recipe))[1].config.objective, ShiftedObjective)
    assert len({masks[0], masks[2], masks[3]}) == (1 if is_causal or recipe == "contrastive" else 3)


@pytest.mark.needs("mass")
def test_a_fresh_mask_is_the_one_that_would_have_been_stored(corpus, prepared, tmp_path):
    # Only with the same cuts in every pass can the two be compared.
    data = opened(prepared("mass"))[0].shards
    stored = prepare_here("mass", corpus=corpus, output=tmp_path / "run", data__dir=data, data__passes=4)
    assert read_passes(stored, (2, 3)) == read_passes(prepared("mass"), (2, 3))


def test_static_masks_repeat_with_the_stored_passes(corpus, tmp_path):
    run = prepare_here("roberta", corpus=corpus, output=tmp_path / "run", objective__static_masks=True)
    _, (first, second, third, fourth) = read_passes(run, range(4))
    assert first == third != second == fourth


@pytest.mark.needs("xlnet")
def test_a_row_past_a_streams_end_has_nothing_to_predict(prepared):
    run, manifest = opened(prepared("xlnet"))
    example = ExampleReader(manifest, run, TRAIN).read(0, 0, manifest.dataset(TRAIN)[0][1].file.rows[0] + 1)
    assert len(example.target_positions) == len(example.target_ids) == 0 < len(example.tokens)
    assert example.labels == {"pair_label": NO_LABEL}


@pytest.mark.parametrize("recipe_name", ["bert", "ernie", "xlnet"])
def test_a_shard_that_gives_no_example_is_stored_and_counted(recipe_name, tmp_path):
    (tmp_path / "text.jsonl").write_bytes(jsonl(make_texts(80)))
    (tmp_path / "word.jsonl").write_bytes(jsonl(["Ba"]))
    corpus = f"[{tmp_path}/text.jsonl, {tmp_path}/word.jsonl]"
    root = prepare_here(recipe_name, corpus=corpus, output=tmp_path / "run", data__valid_fraction=0)
    (part,) = (part for _, part in opened(root)[1].dataset(TRAIN) if part.tokens < 5)
    assert part.file.rows == [0, 0] and part.cut_off == [part.tokens] * 2
    assert verify_run(root)["documents"] == 81


def test_a_stored_pass_of_real_text_is_small(real_data, tmp_path):
    with gzip.open(real_data / "corpus" / "en" / "wikipedia-00.jsonl.gz") as file:
        (tmp_path / "text.jsonl").write_bytes(b"".join(islice(file, 150)))
    changes = {"corpus": tmp_path / "text.jsonl", "data__dir": tmp_path / "data", "data__shard_size": None}
    changes |= {"tokenizer__vocab_size": 8192, "tokenizer__algorithm": "bpe", "tokenizer__lowercase": False}
    costs = {}
    for name in sorted({*recipes.names()} - {"cove", "infersent"}):
        if name == "glove":  # Its examples hold no text.
            continue
        run, manifest = opened(prepare_here(name, output=tmp_path / name, data__seq_len=128, data__passes=1, **changes))
        for phase in range(len(manifest.config.phase_shares)):
            ((_, part),) = manifest.dataset(Dataset("train", phase))
            text_tokens = part.file.read(run.shards)[0]["ranges"].values[:, 2].sum()
            costs[name] = max(costs.get(name, 0), round(float(part.file.size / text_tokens), 2))
    print("Bytes for each example token, without the special ones:", costs)
    assert "quick-thoughts" in REMOVED or costs.pop("quick-thoughts") <= 1.2  # A row is one sentence.
    assert all(cost <= (2 if name in ("xlnet", "mass", "ernie2") else 1) for name, cost in costs.items()), costs


def test_phases_with_the_same_examples_share_their_files(corpus, tmp_path):
    def prepared_with(name, phases):
        changes = {"corpus": corpus, "data__dir": tmp_path / "data", "data__passes": 1}
        return opened(prepare_here("bert", output=tmp_path / name, phases=phases, **changes))

    longer = "{share: 0.25, data.seq_len: 60}, {share: 0.25, data.seq_len: 60, train.lr: 1e-5}"
    run, manifest = prepared_with("four", f"[{{share: 0.25, train.batch_size: 2}}, {{share: 0.25}}, {longer}]")
    for split in ("train", "valid"):
        first, second, third, fourth = (list(manifest.dataset(Dataset(split, phase))) for phase in range(4))
        assert first == second != third == fourth
    stored = sorted((run.shards / "examples").rglob("*.arrow"))
    assert len(stored) == len({part.file.path for one in manifest.shards for part in one.examples.values()})
    assert manifest.size == sum(file.stat().st_size for file in stored + list(run.shards.glob("store/*/*.arrow")))
    assert not verify_run(run.root)["problems"]

    _, plain = prepared_with("one", "[]")
    _, annealed = prepared_with("two", "[{share: 0.5}, {share: 0.5, train.lr: 1e-5}]")
    assert annealed.shards[0].examples["train-2"] == plain.shards[0].examples["train"]


def test_a_flipped_byte_is_never_read(bert_run):
    run, manifest = opened(bert_run)
    path = run.shards / manifest.shards[0].store.path
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(DamagedError, match=path.name):
        ExampleReader(manifest, run, TRAIN).read(0, 0, 0)


@pytest.mark.parametrize(("column", "value", "message"), [(2, 10**6, "outside its document"), (2, 1, "neither")])
def test_the_audit_finds_wrong_examples_behind_a_right_hash(bert_run, column, value, message):
    run, manifest = opened(bert_run)
    shards = list(manifest.shards)
    part = shards[0].examples["train"]
    passes = part.file.read(run.shards)
    ranges = passes[0]["ranges"]
    passes[0]["ranges"] = type(ranges)(ranges.values.copy(), ranges.offsets)
    passes[0]["ranges"].values[:, column] = value
    part.file = ArrowFile.write(run.shards, "examples/wrong.arrow", passes)
    with pytest.raises(DamagedError, match=message):
        audit(manifest.with_shards(shards), run.shards, 401)


def test_the_audit_finds_validation_documents_in_training(bert_run):
    run, manifest = opened(bert_run)
    shards = list(manifest.shards)
    shards[0].held_out_below = 2**63
    with pytest.raises(DamagedError, match="mixes training and validation"):
        audit(manifest.with_shards(shards), run.shards, 401)


def test_a_newer_format_is_refused(bert_run):
    run, _ = opened(bert_run)
    run.manifest.write_text(json.dumps(json.loads(run.manifest.read_text()) | {"format_version": 3}))
    with pytest.raises(InputError, match="format version 3"):
        Manifest.of(run)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(ZeroDivisionError), staged(tmp_path / "file") as temporary:
        temporary.write_text("half")
        raise ZeroDivisionError
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file": "old"}
