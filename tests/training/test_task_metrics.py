import importlib.util
import math
import random

import pytest

from pipeline.config.tasks import Task
from pipeline.errors import InputError
from pipeline.tasks.records import Answer, Record
from training.evaluation.task_metrics import check_installed, score


def scored(task, gold, predictions, **settings):
    return score(Task(task=task, **settings), [Record("", "", (), label=label) for label in gold], predictions)


def test_binary_f1_is_that_of_the_last_label():
    gold, predicted = list("aaab"), list("aabb")
    expected = {"accuracy": 0.75, "f1": 2 / 3, "macro_f1": (0.8 + 2 / 3) / 2, "matthews": 2 / math.sqrt(12)}
    assert scored("classify", gold, predicted, labels=["a", "b"]) == pytest.approx(expected)
    assert scored("classify", gold, predicted, labels=["b", "a"])["f1"] == pytest.approx(0.8)
    assert scored("classify", gold, predicted, labels=["a", "b", "c"])["f1"] == pytest.approx(expected["macro_f1"])


def test_regress_and_choice():
    expected = {"pearson": 0.866, "spearman": 1, "mse": 1 / 3}
    assert scored("regress", [1, 2, 3], [1, 3, 3.0001]) == pytest.approx(expected, abs=1e-3)
    assert scored("choice", [0, 3], [0, 1]) == {"accuracy": 0.5}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("gold", "predicted"), [("ab", "aa"), ("aa", "aa"), ("aa", "ab")])
def test_a_model_that_learned_nothing_scores_zero_as_in_the_libraries(gold, predicted):
    from seqeval import metrics as seqeval
    from sklearn import metrics as sklearn

    gold, predicted = list(gold), list(predicted)
    scores = scored("classify", gold, predicted, labels=["a", "b"])
    assert scores["matthews"] == sklearn.matthews_corrcoef(gold, predicted) == 0
    assert scores["f1"] == sklearn.f1_score(gold, predicted, pos_label="b") == 0
    tags = [[[{"a": "O", "b": "B-x"}[label] for label in side]] for side in (gold, predicted)]
    scores = scored("tag", *tags, labels=["O", "B-x"])
    for name in ("precision", "recall", "f1"):
        assert scores[name] == getattr(seqeval, f"{name}_score")(*tags) == 0


def test_undefined_figures_are_left_out_in_silence(recwarn):
    assert scored("regress", [1, 2], [1, 1]) == {"mse": 0.5}
    assert scored("regress", [1, 2], [1, math.nan]) == {}
    assert scored("rank", [(0, 0)], [(1, 2)]) == {}
    assert scored("choice", [], []) == {}
    assert not recwarn


def test_rank_agrees_with_scikit_learn():
    from sklearn.metrics import label_ranking_average_precision_score, ndcg_score

    rng = random.Random(0)
    gold = [rng.sample([0, 0, 0, 1, 2], 5) for _ in range(20)]
    predicted = [[rng.random() for _ in range(5)] for _ in gold]
    scores = scored("rank", gold, predicted)
    assert scores["ndcg"] == pytest.approx(ndcg_score(gold, predicted))
    relevant = [[int(gain > 0) for gain in gains] for gains in gold]
    assert scores["map"] == pytest.approx(label_ranking_average_precision_score(relevant, predicted))


def test_a_tie_earns_nothing():
    scores = scored("rank", [(1, 0), (1,)], [(0.5, 0.5), (0,)])
    assert (scores["accuracy"], scores["mrr"]) == (0.5, 0.75)


def test_entities_agree_with_seqeval():
    from seqeval.metrics import f1_score, precision_score, recall_score

    rng = random.Random(0)
    gold, predicted = ([rng.choices(["O", "B-a", "I-a", "B-b", "S-b"], k=6) for _ in range(40)] for _ in range(2))
    scores = scored("tag", gold, predicted)
    for name, theirs in {"f1": f1_score, "precision": precision_score, "recall": recall_score}.items():
        assert scores[name] == pytest.approx(theirs(gold, predicted))
    assert scored("tag", [("B-a", "L-a", "U-a")], [("B-a", "L-a", "O")])["recall"] == 0.5
    assert scored("tag", [("INTJ", "SYM")], [("INTJ", "X")]) == {"accuracy": 0.5}


# The figures are from `squad_metrics` in transformers 4.57.1. The version that we test with no longer has it.
@pytest.mark.parametrize(
    ("right", "guess", "exact", "f1"),
    [
        ("The Normans", "normans!", 1, 1.0),
        ("a Norse leader, the leader", "leader", 0, 0.5),
        ("1,000 (an era)", "1000 years", 0, 0.5),
        ("leader", "", 0, 0),
        ("Rollo’s", "Rollos", 0, 0),
        ("well-known theatre", "well known theatre", 0, 0.4),
    ],
)
def test_spans_agree_with_transformers(right, guess, exact, f1):
    assert scored("span", [(Answer(0, right),)], [guess]) == pytest.approx({"exact_match": exact, "f1": f1})


def test_spans_without_answers_and_in_chinese():
    scores = scored("span", [(Answer(0, "x"), Answer(0, "y z")), (), ()], ["y", "", "x"])
    assert scores["exact_match"] == pytest.approx(1 / 3)
    assert (scores["has_answer_f1"], scores["no_answer_f1"]) == pytest.approx((2 / 3, 0.5))
    assert scored("span", [(Answer(0, "北京大学"),)], ["北京。"])["f1"] == pytest.approx(2 / 3)


def test_seq2seq_takes_the_best_of_several_references():
    gold = [("something else", "the cat sat on the mat"), ("ein Mädchen läuft über die Straße",)]
    expected = {"bleu": 100, "chrf": 100, "rouge1": 1, "rouge2": 1, "rougeL": 1}
    assert scored("seq2seq", gold, [gold[0][1], gold[1][0]]) == pytest.approx(expected)
    assert scored("seq2seq", gold, ["", ""]) == dict.fromkeys(expected, 0)


def test_seq2seq_on_chinese():
    scores = scored("seq2seq", [("今天北京的天气很好",)], ["今天北京的天气不好"])
    assert 60 < scores["bleu"] < 90
    assert scores["rouge1"] == pytest.approx(8 / 9)


def test_missing_libraries_are_named(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    check_installed(Task(task="classify"))
    check_installed(Task(task="tag", labels=["NOUN", "VERB"]))
    for task in (Task(task="seq2seq"), Task(task="tag", labels=["O", "B-x"])):
        with pytest.raises(InputError, match=r"pip install '\.\[metrics\]'"):
            check_installed(task)
