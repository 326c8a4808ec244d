"""A corpus at an `hf://` path, from a stand-in for the hub on loopback."""

import hashlib
import json
import re
from urllib.parse import unquote

import pytest

from launch.stages.data_stage import match_pinned_data
from pipeline.config.load import load_config
from pipeline.config.withheld import as_shown
from pipeline.errors import InputError
from pipeline.hub import datasets
from pipeline.messages import for_display
from preprocess.corpus.documents import read_whole_file
from preprocess.corpus.groups import Corpus
from tests.hub_service import MEMBER, Hub, serving
from tests.preprocess.corpus_files import written
from tests.preprocess.test_archives import zipped

OLD, NEW = "a" * 40, "b" * 40
FILES = {
    "README.md": b"A card.",
    "en/train-0.parquet": written("parquet", ["En one", "En two", "En three"]),
    "en/train-test-tubes.jsonl": written("jsonl", ["En four"]),
    "en/held.jsonl": written("jsonl", ["En held"]),
    "en/test-0.jsonl": written("jsonl", ["En test"]),
    "de/all #1.zip": zipped({"a.txt": b"De eins", "b.txt": b"De zwei"}),
}
ENGLISH = {"train": "en/train-*", "validation": ["en/held.jsonl"], "test": "en/test-*"}
CONFIGS = [
    {"config_name": "en", "data_files": [{"split": split, "path": path} for split, path in ENGLISH.items()]},
    {"config_name": "de", "data_dir": "de"},
]
_REQUEST = re.compile(r"(?:/api)?/datasets/(org/\w+)(?:/(revision|tree|resolve)/([^/?]+)/?([^?]*))?(\?.*)?")


class DatasetHub(Hub):
    """`org/open` and `org/gated` declare CONFIGS, and `org/bare` none. Anyone may list a gated one."""

    def do_GET(self):
        if not (request := _REQUEST.fullmatch(self.path)):
            return self.answer(404, {})
        repository, verb, revision, name, query = (unquote(part or "") for part in request.groups())
        commit = self.server.refs.get(revision or "main", revision)
        if self.server.faults:
            return self.answer(self.server.faults.pop(), {})
        if repository not in ("org/open", "org/gated", "org/bare"):
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        if (files := self.server.commits.get(commit)) is None:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if verb == "resolve":
            if repository == "org/gated" and MEMBER not in self.headers.get("Authorization", ""):
                return self.answer(401, {"X-Error-Code": "GatedRepo"})
            first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            return self.answer(206, {}, files[name][first : last + 1])
        if verb != "tree":
            card = {} if repository == "org/bare" else {"cardData": {"configs": CONFIGS}}
            return self.answer(200, {}, json.dumps({"id": repository, "sha": commit, **card}).encode())
        entries = [{"type": "directory", "path": folder, "oid": folder} for folder in ("en", "de")]
        for path, content in files.items():
            entries.append(
                {"type": "file", "path": path, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
            )
        entries = [entry for entry in entries if entry["path"].startswith(f"{name}/".lstrip("/"))]
        if "recursive=true" not in query.lower():
            entries = [entry for entry in entries if entry["path"].rpartition("/")[0] == name]
        if not entries:
            return self.answer(404, {"X-Error-Code": "EntryNotFound"})
        return self.answer(200, {}, json.dumps(entries).encode())

    def do_POST(self):
        """The client asks in this way only after a path that is in no listing."""
        self.rfile.read(int(self.headers["Content-Length"]))
        self.answer(200, {}, b"[]")
        self.wfile.write(b"[]")


def forget():
    """As a new process would."""
    datasets._described.cache_clear()
    datasets._system.cache_clear()
    datasets._resolved.clear()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    commits = {OLD: FILES, NEW: FILES | {"en/held.jsonl": written("jsonl", ["En pushed"])}}
    with serving(commits, tmp_path / "home", monkeypatch, DatasetHub) as server:
        server.refs, server.faults = {"main": OLD, "refs/convert/parquet": NEW}, []
        monkeypatch.chdir(tmp_path)
        yield server
    forget()


def config_of(path, *others):
    return load_config("bert", [f"corpus=hf://datasets/{path}", "output=run", *others])


def texts(config):
    corpus = Corpus.of(config)
    sides = corpus.train, corpus.valid
    return [[one.text.decode() for file in side for one in read_whole_file(file)] for side in sides]


@pytest.mark.parametrize(
    ("path", "train", "valid"),
    [
        ("org/open?config=en", ["En one", "En two", "En three", "En four"], ["En held"]),
        ("org/open?config=en&split=test", ["En test"], []),
        ("org/open?config=de", ["De eins", "De zwei"], []),
        ("org/open/en/*.parquet", ["En one", "En two", "En three"], []),
        ("org/open/de/all #1.zip/b.txt", ["De zwei"], []),
        ("org/open@refs/convert/parquet/en/held.jsonl", ["En pushed"], []),
        ("org/bare?split=train", ["En one", "En two", "En three", "En four"], []),
    ],
)
def test_a_path_chooses_the_files(hub, path, train, valid):
    assert texts(config_of(path)) == [train, valid]


def test_a_glob_in_a_card_matches_files_and_not_folders(hub, monkeypatch):
    nested = {
        "en/train-old/0.jsonl": written("jsonl", ["En old"]),
        "en/train-old/a/1.jsonl": written("jsonl", ["En a"]),
    }
    hub.commits[OLD] = FILES | nested
    assert texts(config_of("org/open?config=en&split=train"))[0] == ["En one", "En two", "En three", "En four"]
    for pattern in ("en/train-old", "en/*-old/**", "en/*-old/**/*.jsonl"):
        monkeypatch.setitem(CONFIGS[0]["data_files"][0], "path", pattern)
        forget()
        assert texts(config_of("org/open?config=en&split=train"))[0] == ["En old", "En a"]


def test_a_file_that_a_card_also_holds_out_is_not_trained_on(hub, monkeypatch):
    splits = {"train": "en/*", "test": ["en/test-*", "en/held.jsonl"], "validation": "en/held.jsonl", "few": "en/tr*"}
    monkeypatch.setitem(CONFIGS[0], "data_files", [splits])
    train = ["En one", "En two", "En three", "En four"]
    assert texts(config_of("org/open?config=en")) == [train, ["En held"]]
    assert texts(config_of("org/open?config=en&split=train")) == [train, []]
    assert texts(config_of("org/open?config=en&split=test")) == [["En held", "En test"], []]
    splits["train"] = "en/test-0.jsonl"
    forget()
    for query in ("", "&split=train"):
        with pytest.raises(InputError, match="also for validation or testing"):
            texts(config_of(f"org/open?config=en{query}"))


@pytest.mark.parametrize(
    "argument",
    [
        *(f"corpus=hf://datasets/org/open{end}" for end in ("?token=", "?config=en&key=", "?config=en?token=")),
        *(f"corpus=hf://datasets/{end}" for end in ("open?key=", "org/open/en?access-token=", "org/open/en&token=")),
        *(f"{key}=hf://datasets/org/open?token=" for key in ("data.dir", "data.dictionary", "tokenizer.pretrained")),
    ],
)
def test_a_token_in_a_path_is_refused_before_it_is_shown_or_saved(hub, argument):
    with pytest.raises(InputError, match="HF_TOKEN") as refusal:
        config_of("org/open/en", argument + MEMBER)
    assert MEMBER not in repr(refusal.value) + as_shown(argument + MEMBER) + for_display(argument + MEMBER)


def test_a_split_takes_no_file_of_another_for_its_folders_name(hub):
    hub.commits[OLD] = {f"train_test/{name}.jsonl": written("jsonl", [name]) for name in ("train", "test", "dev")}
    for split in ("train", "test", "dev"):
        assert texts(config_of(f"org/bare?split={split}")) == [[split], []]


def test_a_run_keeps_its_commit_when_the_branch_moves(hub):
    config = config_of("org/open?config=en&split=validation")
    assert (config.corpus[0].path, config.source_names) == (
        f"hf://datasets/org/open@{OLD}?config=en&split=validation",
        ["en"],
    )
    hub.refs["main"] = NEW
    forget()
    assert texts(config) == [["En held"], []]
    again = config_of("org/open?config=en&split=validation")
    assert texts(again) == [["En pushed"], []]
    assert match_pinned_data(again, config, None).corpus == config.corpus
    forget()
    with pytest.raises(InputError, match="corpus"):
        match_pinned_data(config_of(f"org/open@{NEW}?config=en&split=validation"), config, None)


def test_a_failing_request_is_made_again(hub):
    hub.faults += [503, 429]
    assert texts(config_of("org/open/en/held.jsonl")) == [["En held"], []]
    assert not hub.faults


def test_a_gated_dataset_opens_to_a_token(hub, monkeypatch):
    with pytest.raises(InputError, match=r"org/gated is gated, and you are not logged in.*/datasets/org/gated"):
        texts(config_of("org/gated?config=de"))
    monkeypatch.setenv("HF_TOKEN", MEMBER)
    assert texts(config_of("org/gated?config=de")) == [["De eins", "De zwei"], []]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["org/absent"], "no such dataset, or it is private"),
        (["org/open@v9"], "no revision v9"),
        (["org/open"], "no default configuration.*one of en, de"),
        (["org/open?config=fr"], "no configuration `fr`"),
        (["org/open?config=en&split=dev"], "no split `dev`. It has train, validation, test"),
        (["org/open/fr"], "no files match"),
        (["org/open/en?split=train"], "both by a path and by"),
        (["org/open?subset=en"], "may end only in"),
        (["open"], "names no dataset"),
        (["org/open/en", "data.dir=hf://datasets/org/open"], "only a corpus may be on the hub"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(hub, arguments, message):
    with pytest.raises(InputError, match=message):
        texts(config_of(*arguments))
