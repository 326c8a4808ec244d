"""A corpus of every kind of source gives the same data from object storage and on Dask, and can be planned."""

import gzip
import json

import psutil
import pytest

from launch.commands.plan.data import survey
from pipeline.config.load import load_config, open_run
from pipeline.config.render import as_yaml
from pipeline.io.paths import place
from pipeline.io.storage import write_text
from pipeline.shards.manifest import Manifest
from tests.preprocess.cluster import Cluster
from tests.preprocess.corpus_files import columnar, written
from tests.preprocess.test_archives import tarred, zipped
from tests.preprocess.test_hub_datasets import FILES, OLD, hub  # noqa: F401
from tests.preprocess.test_tokenised import END, TEXTS, given, write_ids, write_megatron  # noqa: F401
from tests.support import make_texts, prepare_here, settings, wait_until


@pytest.mark.long
def test_every_kind_of_source_in_every_place(hub, given, bucket, tmp_path):  # noqa: F811
    (tokenizer, ids), texts = given, make_texts(200, seed=1)
    hub.commits[OLD] = FILES | {"en/train-0.parquet": written("parquet", texts[:40])}
    (folder := tmp_path / "files").mkdir()
    garbled = [f"CafÃ© {text}" for text in texts[40:120]]
    (folder / "a.tgz").write_bytes(gzip.compress(tarred({"a.jsonl": written("jsonl", garbled), "b.txt": b"Small."})))
    scored = [{"text": text, "score": index % 2} for index, text in enumerate(texts[120:])]
    (folder / "b.zip").write_bytes(zipped({"b.parquet": columnar("parquet", scored)}))
    write_ids(folder / "c.stream", ids[:20])
    write_megatron(folder / "d", [[[*row, END]] for row in ids[20:]])
    for path in folder.iterdir():
        place(f"{bucket}/{path.name}").write_bytes(path.read_bytes())

    def changes(root, output):
        corpus = [
            "hf://datasets/org/open?config=en",
            {"path": f"{root}/a.tgz", "curate": {"repair_unicode": True}},
            {"path": f"{root}/b.zip/*.parquet", "where": "score > 0"},
            f"{root}/c.stream",
            f"{root}/d",
        ]
        return tokenizer | {"corpus": json.dumps(corpus), "output": tmp_path / output, "data__shard_size": 4000}

    expected = Manifest.of(open_run(prepare_here("roberta", **changes(folder, "local")))[1])
    assert (expected.repaired, expected.dropped["not_selected"]) == (80, 40)
    assert expected.documents + expected.dropped.get("in_validation", 0) == 41 + 81 + 40 + len(TEXTS)

    planned = survey(load_config("roberta", settings("roberta", **changes(bucket, "planned"))), tmp_path / "plan")
    assert planned.whole.tokens == pytest.approx(expected.tokens, rel=0.02)

    with Cluster() as cluster:
        _, address = cluster.scheduler()
        cluster.worker(address)
        on_dask = changes(bucket, "dask") | {"preprocess__runner": "dask", "preprocess__address": address}
        write_text(tmp_path / "dask/config.yaml", as_yaml(load_config("roberta", settings("roberta", **on_dask))))
        driver = cluster.driver(tmp_path / "dask")
        wait_until(lambda: driver.status() == psutil.STATUS_ZOMBIE)
    assert Manifest.of(open_run(tmp_path / "dask")[1]).fingerprint == expected.fingerprint
