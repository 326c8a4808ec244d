"""Few-shot and cloze scoring, and the `evals` section up to the start of training."""

import copy
import json
import math
import random
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from launch import api
from launch.commands.scoring import parse_eval
from launch.stages.eval_inputs import read_eval, read_evals
from launch.stages.order import run_stages
from pipeline.config.load import load_config, open_run
from pipeline.errors import InputError
from pipeline.tasks.eval_sets import StoredEvals
from pipeline.tasks.prompts import Prompt
from tests.support import make_texts, settings
from tests.tasks import pretrained, rows_of, task_of
from tests.training import oracle
from training.inference.load_model import load_trained
from training.inference.zero_shot import likelihoods, tokenise


def written(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def decoder(prepared, tmp_path_factory):
    """A random model's folder, and transformers' log-probability of a continuation and whether it is greedy."""
    folder = tmp_path_factory.mktemp("decoder")
    model = pretrained(prepared("gpt2"), folder / "model", randomise=True)
    theirs = oracle.in_transformers(load_trained(str(model)), folder / "export")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "export")

    @torch.no_grad()
    def likelihood(context, continuation):
        whole = tokenizer(context + continuation).input_ids
        count = len(whole) - len(tokenizer(context).input_ids)
        ids = torch.tensor(whole[-theirs.config.n_positions - 1 :])
        scores = theirs(ids[None, :-1]).logits[0, -count:].log_softmax(1)
        return float(scores[range(count), ids[-count:]].sum()), bool((scores.argmax(1) == ids[-count:]).all())

    return model, likelihood


def test_few_shot_scores_are_transformers_likelihoods(decoder, tmp_path):
    (model, likelihood), files = decoder, task_of("choice", tmp_path, count=40)
    draw, hits = random.Random(1234), []
    for row in rows_of("choice", 40, seed=1):
        shots = [f"Q: {one['prompt']} {one['options'][one['label']]}" for one in draw.sample(rows_of("choice", 40), 2)]
        context = "\n\n".join([*shots, f"Q: {row['prompt']}"])
        totals = np.array([likelihood(context, f" {option}")[0] for option in row["options"]])
        hits.append(np.argmax([totals, totals / list(map(len, row["options"]))], 1) == row["label"])
    scores = api.load(model).evaluate(files, shots=2, template="Q: {text}")
    assert [scores["accuracy"], scores["accuracy_by_character"]] == pytest.approx(np.mean(hits, 0))
    assert scores["truncated"] and scores["records"] == 40


def test_cloze_scores_the_last_word(decoder, tmp_path):
    (model, likelihood), passages = decoder, [text[:40].strip() for text in make_texts(30)]
    passages = [passage for passage in passages if " " in passage]
    loaded = api.load(model)
    for written_on in loaded.generate(passages[:12], max_tokens=1):  # Some words that the model would write itself.
        passages.append(written_on["prompt"] + written_on["text"].rstrip())
    pairs = [passage.rsplit(" ", 1) for passage in passages]
    totals, greedy = np.mean([likelihood(context, f" {word}") for context, word in pairs], 0)
    expected = pytest.approx({"accuracy": greedy, "perplexity": math.exp(-totals), "records": len(pairs)}, rel=1e-4)
    file = written(tmp_path / "passages.jsonl", [{"text": passage} for passage in passages])
    assert greedy and loaded.evaluate(task="cloze", valid_file=file) == expected
    file = written(tmp_path / "split.jsonl", [{"text": context, "word": word} for context, word in pairs])
    assert loaded.evaluate({"columns.label": "word"}, task="cloze", valid_file=file) == expected


def test_a_prompt_and_its_answer_are_tokenised_as_one_text(decoder):
    trained = load_trained(str(decoder[0]))

    def tokens(text):
        return trained.tokenizer.encode([text.encode()]).ids.tolist()

    for text, whole in (("Bado", "Bado kime"), ("Bado ", "Bado kime"), ("Bado\n", "Bado\nkime"), ("好", "好kime")):
        ((ids, count),) = tokenise(trained, Prompt(text, ["kime"], ""))
        assert (ids.tolist(), count) == (tokens(whole), len(tokens(whole)) - len(tokens(text.strip())))
    ((ids, count),) = tokenise(trained, Prompt("", ["kime"], ""))
    assert (ids.tolist(), count) == ([trained.tokenizer.specials.separator, *tokens("kime")], len(tokens("kime")))


def test_a_prompt_begins_as_the_models_documents_do(decoder):
    plain = load_trained(str(decoder[0]))
    marked = replace(plain, tokenizer=copy.copy(plain.tokenizer))
    marked.tokenizer.specials = replace(plain.tokenizer.specials, bos=(bos := plain.tokenizer.specials.cls))
    for text, whole in (("Bado", "Bado kime"), ("", "kime")):
        ((ids, _),) = tokenise(marked, Prompt(text, ["kime"], ""))
        assert ids.tolist() == [bos, *plain.tokenizer.encode([whole.encode()]).ids]


def test_a_prompt_is_cut_to_the_context_that_has_been_trained_so_far(decoder):
    phases = "phases=[{share: 0.5, data.seq_len: 8}, {share: 0.5, data.seq_len: 48}]"
    trained = replace(load_trained(str(decoder[0])), config=load_config("llama", [phases]))
    prompts = [Prompt("Bado kime " * 5, ["fa"], "")]
    assert [likelihoods(replace(trained, phase=phase), prompts)[0][0].is_truncated for phase in (0, 1)] == [True, False]


def test_a_cloze_record_without_text_is_left_out(tmp_path, capsys):
    file = written(tmp_path / "a.jsonl", [{"text": None}, {"text": "Bado kime"}, {"text": ""}, {"id": 4}])
    (prompt,) = read_eval(parse_eval(["task=cloze", f"valid_file={file}"])).prompts()
    assert prompt.split(*prompt.answers) == ("Bado", " kime") and "3 records have no text" in capsys.readouterr().err


def test_no_shot_is_a_scored_record(tmp_path):
    rows = [{"text": f"Text {number}.", "label": number % 2} for number in range(5)]
    files = [
        f"train_file={written(tmp_path / 'a.jsonl', rows)}",
        f"valid_file={written(tmp_path / 'b.jsonl', rows[2:])}",
    ]
    found = read_eval(parse_eval(["task=classify", *files, "shots=2", "label_words={0: no, 1: yes}"]))
    for prompt, row in zip(found.prompts(), rows[2:], strict=True):
        *shots, asked = prompt.text.split("\n\n")
        assert (sorted(shots), asked, prompt.answers) == (["Text 0. no", "Text 1. yes"], row["text"], ["no", "yes"])
    with pytest.raises(InputError, match="has 2 records to draw from"):
        read_eval(parse_eval(["task=classify", *files, "shots=3"]))


@pytest.mark.parametrize(
    ("recipe", "evals", "message"),
    [
        ("gpt2", "[dev.tsv]", "must list tasks"),
        ("gpt2", "[{task: choice}]", "needs valid_file"),
        ("gpt2", "[{task: choice, valid_file: a, shots: 2}]", "drawn from train_file"),
        ("gpt2", "[{task: choice, valid_file: a, train_file: b}]", "add shots"),
        ("gpt2", "[{task: choice, valid_file: a, pool: max}]", "`pool` has no effect"),
        ("gpt2", "[{task: cloze, valid_file: a, template: 'So {text}'}]", "`template` has no effect"),
        ("gpt2", "[{task: choice, valid_file: a}, {task: cloze, valid_file: b}]", "a `name` of its own"),
        ("gpt2", "[{task: choice, valid_file: a, shot: 2}]", "`shot` is not a setting"),
        ("gpt2", "[{task: cloze, valid_file: a, query_prefix: b}]", "`query_prefix` has no effect"),
        ("bert", "[{task: retrieval, valid_file: a, columns: {text: b}}]", "`columns` has no effect"),
        ("bert", "[{task: retrieval, valid_file: [a, b]}]", "takes one valid_file"),
        ("bert", "[{task: choice, valid_file: a}]", "needs a causal model"),
        ("bert", "[{task: similarity, valid_file: a, layers: [13]}]", "The layers go from 0"),
        ("word2vec", "[{task: similarity, valid_file: a, pool: max}]", "its own vector"),
    ],
)
def test_settings_that_cannot_take_effect_are_refused(recipe, evals, message):
    with pytest.raises(InputError, match=message):
        load_config(recipe, [f"evals={evals}"])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("task=choice valid_file=missing.jsonl", "no such file"),
        ("task=cloze valid_file=words.jsonl", "line 1 has no last word"),
        ("task=classify valid_file=words.jsonl template=So", "template must hold"),
        ("task=classify valid_file=texts/large.jsonl", "is in the corpus too"),
    ],
)
def test_files_are_checked_before_any_work(corpus, tmp_path, monkeypatch, keys, message):
    monkeypatch.chdir(tmp_path)
    written(tmp_path / "words.jsonl", [{"text": "Bado", "label": "a"}, {"text": "kime", "label": "b"}])
    given = [f"evals.{key}" for key in keys.split()]
    config = load_config("gpt2", [*settings("gpt2", corpus=shutil.copytree(corpus, "texts"), output="run"), *given])
    with pytest.raises(InputError, match=message):
        run_stages(config, ["preprocess", "train"])
    assert not (tmp_path / "run").exists()


def test_a_run_keeps_its_own_copy_and_may_change_its_tasks(prepared, tmp_path, capsys):
    root = shutil.copytree(prepared("gpt2"), tmp_path / "run")
    file = written(tmp_path / "dev.jsonl", [{"text": "Fa", "label": "no"}, {"text": "Mu", "label": "1.50"}])
    rank = task_of("rank", tmp_path) | {"shots": 1}

    def start(*changes):
        run_stages(load_config(str(root / "config.yaml"), [f"output={root}", *changes]), ["preprocess"])
        return read_evals(open_run(root)[0])

    first = start(f"evals=[{{task: classify, valid_file: {file}, label_words: {{no: off, 1.50: on}}}}, {rank}]")
    assert first[0].prompts()[0].answers == ["off", "on"] and "have changed" not in capsys.readouterr().err
    for path in tmp_path.glob("*.jsonl"):
        path.unlink()
    start("evals.every=7")
    stored = StoredEvals.load(root / "evals.json").sets
    assert [(one.prompts(), one.settings.every) for one in stored] == [(one.prompts(), 7) for one in first]
    written(file, [{"text": "Other", "label": "no"}])
    assert len(start()[0].valid) == 1 and "have changed" in capsys.readouterr().err
    assert start("evals=[]") == [] and not (root / "evals.json").exists()
