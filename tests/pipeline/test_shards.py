import json

import pyarrow as pa
import pytest

from pipeline.errors import DamagedError, InputError
from pipeline.run_folder import open_run
from pipeline.shards.arrow_file import ArrowFile
from pipeline.shards.audit import audit
from pipeline.shards.manifest import Manifest
from pipeline.shards.reader import ExampleReader
from pipeline.storage import staged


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
        "marks": "list<item: uint8>",
    }
    assert {field.name: str(field.type) for field in examples.schema} == {
        "ranges": "list<item: fixed_size_list<item: uint32>[4]>",
        "pair_label": "uint8",
        "target_bits": "list<item: uint8>",
        "replacements": "list<item: uint16>",
    }
    assert store.schema.metadata == examples.schema.metadata == {b"format_version": b"1"}
    stored = examples.get_batch(1).to_pylist()[3]
    a, b = (store["tokens"][row].as_py()[start : start + length] for row, start, length, _ in stored["ranges"])
    example = ExampleReader(manifest, run, "train").read(1, 0, 3)
    assert example.tokens.tolist() == [2, *a, 3, *b, 3]
    assert example.input_ids[example.target_positions].tolist() == stored["replacements"]


def test_passes_beyond_the_stored_ones_reuse_cuts_with_fresh_masks(prepared, recipe):
    run, manifest = opened(prepared(recipe))
    reader = ExampleReader(manifest, run, "train")
    first, second, third, fifth = (reader.read(number, 0, 30) for number in (0, 1, 2, 4))
    assert first.tokens.tolist() == third.tokens.tolist() == fifth.tokens.tolist() != second.tokens.tolist()
    assert len({tuple(example.target_positions) for example in (first, third, fifth)}) == 3


def test_a_flipped_byte_is_never_read(bert_run):
    run, manifest = opened(bert_run)
    path = run.shards / manifest.shards[0].store.path
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(DamagedError, match=path.name):
        ExampleReader(manifest, run, "train").read(0, 0, 0)


@pytest.mark.parametrize(("column", "value", "message"), [(2, 10**6, "outside its document"), (2, 1, "neither")])
def test_the_audit_finds_wrong_examples_behind_a_right_hash(bert_run, column, value, message):
    run, manifest = opened(bert_run)
    part = manifest.shards[0].examples["train"]
    passes = part.file.read(run.shards)
    ranges = passes[0]["ranges"]
    passes[0]["ranges"] = type(ranges)(ranges.values.copy(), ranges.offsets)
    passes[0]["ranges"].values[:, column] = value
    part.file = ArrowFile.write(run.shards, "examples/wrong.arrow", passes)
    with pytest.raises(DamagedError, match=message):
        audit(manifest, run.shards, 401)


def test_the_audit_finds_validation_documents_in_training(bert_run):
    run, manifest = opened(bert_run)
    manifest.shards[0].held_out_below = 2**63
    with pytest.raises(DamagedError, match="mixes training and validation"):
        audit(manifest, run.shards, 401)


def test_a_newer_format_is_refused(bert_run):
    run, _ = opened(bert_run)
    run.manifest.write_text(json.dumps(json.loads(run.manifest.read_text()) | {"format_version": 2}))
    with pytest.raises(InputError, match="format version 2"):
        Manifest.of(run)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(ZeroDivisionError), staged(tmp_path / "file") as temporary:
        temporary.write_text("half")
        raise ZeroDivisionError
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file": "old"}
