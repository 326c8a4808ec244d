"""What `compare` makes of its arguments, and of the seeds' scores. Nothing is trained."""

import re

import numpy as np
import pytest
from scipy.stats import tukey_hsd

from launch.commands.compare.command import compare
from launch.commands.compare.noise import Spread, differences
from launch.commands.compare.request import read_comparison
from launch.commands.compare.results import Results
from launch.commands.compare.table import as_markdown
from pipeline.errors import InputError

TASK = ["task=classify", "train_file=trec/train.txt", "valid_file=trec/test.txt"]


def test_variants_are_named_by_what_they_change_and_keep_it_to_themselves():
    members = ["bert", "bert objective.masking=word", "bert name=slow train.lr=1e-5"]
    found = read_comparison([*members, "corpus=text", "output=out", "train.lr=2e-3", "budget.tokens=1.5M", *TASK])
    assert [one.name for one in found.members] == ["bert", "bert-masking-word", "slow", "untrained"]
    configs = [one.config() for one in found.members]
    assert [one.train.lr for one in configs] == [2e-3, 2e-3, 1e-5, 2e-3]
    assert [one.objective.masking for one in configs] == ["token", "word", "token", "token"]
    assert {one.model.size for one in configs} == {"tiny"} and len({one.data.dir for one in configs}) == 1
    assert (found.budget.tokens, found.seeds, found.tasks[0].name) == (1_500_000, [0, 1, 2], "trec")


def test_a_file_says_the_same_as_arguments_and_gives_way_to_them(tmp_path):
    (path := tmp_path / "c.yaml").write_text(
        "members: [bert, gpt2 name=left]\ncorpus: text\noutput: out\nbudget: {flops: 1e12}\nseeds: 5\nbaseline: left\n"
        "tasks:\n- {task: tag, train_file: ud/a, valid_file: ud/b, metric: accuracy, train: {lr: 0.1}}\n"
        "- {task: classify, name: frozen, train_file: a, valid_file: b, probe: true}\n"
    )
    found = read_comparison([f"config={path}", "seeds=[4, 9]"])
    assert [(one.name, one.copy_of) for one in found.members] == [("bert", None), ("left", None), ("untrained", "left")]
    assert (found.budget.flops, found.seeds) == (1e12, [4, 9])
    assert [(one.name, one.is_probe, one.metric) for one in found.tasks] == [
        ("ud", False, "accuracy"),
        ("frozen", True, None),
    ]
    assert "train.lr=0.1" in found.tasks[0].arguments
    tuned, probed = read_comparison([f"config={path}", "tasks.train.lr=0.5"]).tasks
    assert "train.lr=0.5" in tuned.arguments and probed == found.tasks[1]


def test_a_pretrained_model_is_not_called_untrained(finished):
    found = read_comparison(["bert", f"model.init_from={finished}", "corpus=text", "output=out", *TASK])
    assert [one.name for one in found.members] == ["bert", "initial"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Say what to compare"),
        (["bert", "bert"], "Two members are called `bert`"),
        (["bert name=../up"], "cannot name a folder"),
        (["bert seed=3"], "seed is the same for all members"),
        (["bert", "gpt2 corpus=other"], "gpt2-corpus-other has another corpus"),
        (["bert", "gpt2 train.lrr=1"], "Member gpt2-lrr-1: "),
        (["bert", "budget=5"], "Give one budget"),
        (["bert", "budget.tokens=5", "budget.minutes=5"], "Give one budget"),
        (["bert", "budget.tokens=0"], "Give one budget"),
        (["bert", "budget.tokens=1M", "train.steps=5"], "train.steps has no effect"),
        (["bert", "bert name=long train.steps=5"], "train.steps has no effect"),
        (["bert", "train.warmup=5000"], "Give a share"),
        (["bert", "train.time_limit=4h"], "would start anew with each run"),
        (["word2vec", "glove", "budget.flops=1e10"], "has no flops to count"),
        (["bert", "seeds=0"], "seeds=0 is not valid"),
        (["bert", "parallel=2"], "parallel has no effect without --submit"),
        (["bert", "launch.backend=kubernetes"], "Add --submit"),
        (["bert", "baseline=bert"], "baseline has no effect without a task"),
        (["bert", "baseline=gpt2", *TASK], "baseline=gpt2 is no member"),
        (["bert", "task=classify", "train_file=a"], "needs `task`, such as classify, and a `valid_file`"),
        (["bert", *TASK], "trec/train.txt"),
        (["word2vec", *TASK], "give the task probe=true"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(arguments, message, corpus, tmp_path):
    with pytest.raises(InputError, match=re.escape(message)):
        compare([*arguments, f"corpus={corpus}", f"output={tmp_path / 'out'}"], submits=False)
    assert not (tmp_path / "out").exists()


def test_a_folder_with_other_things_is_left_alone(corpus, tmp_path):
    (tmp_path / "table.md").write_text("mine")
    with pytest.raises(InputError, match="not a comparison's folder"):
        compare(["bert", f"corpus={corpus}", f"output={tmp_path}"], submits=False)
    assert (tmp_path / "table.md").read_text() == "mine"


def test_it_keeps_out_of_the_corpus(corpus):
    with pytest.raises(InputError, match="lies inside the corpus"):
        compare(["bert", f"corpus={corpus}", f"output={corpus}/out"], submits=False)


def test_noise_is_judged_as_scipy_judges_it():
    draw = np.random.default_rng(0)
    groups = [draw.normal(mean, 1, seeds).tolist() for mean, seeds in ((0, 3), (0.5, 4), (9, 3))]
    interval = tukey_hsd(*groups, equal_var=False).confidence_interval(0.95)
    found = list(differences("f1", {str(index): Spread.of(one) for index, one in enumerate(groups)}, is_loss=False))
    for one in found:
        pair = int(one.better), int(one.worse)
        assert (one.difference - one.margin, one.difference + one.margin) == pytest.approx(
            (interval.low[pair], interval.high[pair])
        )
        assert one.within_noise == (interval.low[pair] <= 0)
    assert sorted(one.within_noise for one in found) == [False, False, True]


def test_a_collapsed_seed_does_not_hide_the_others_difference():
    scores = {"a": [0.900, 0.901, 0.902], "b": [0.700, 0.701, 0.702], "c": [0.85, 0.30, 0.84], "d": [0.5] * 3}
    found = differences("f1", {name: Spread.of(one) for name, one in scores.items()}, is_loss=False)
    assert {one.better + one.worse for one in found if not one.within_noise} == {"ab", "ad", "bd"}


def test_a_task_that_tells_no_members_apart_takes_one_line():
    def findings(best):
        spreads = {"a": Spread.of([best, best + 0.01]), "b": Spread.of([0.50, 0.51]), "c": Spread.of([0.49, 0.50])}
        results = Results({"tokens": 1}, [0, 1], differences=list(differences("f1", spreads, is_loss=False)))
        return re.findall("^- (.*)", as_markdown(results), re.MULTILINE)

    assert findings(0.51) == ["f1: every difference is within noise."]
    assert findings(0.9) == ["f1: a is ahead of b, c.", "f1: b is within noise of c."]


def test_a_failure_is_text_in_the_markdown():
    results = Results({"tokens": 1}, [0], failures={"a": "<b>*x*|[y](z)"})
    assert r"a failed: \<b\>\*x\*\|\[y\](z)" in as_markdown(results, escapes=True)


def test_one_seed_decides_nothing_and_a_lower_loss_is_better():
    (found,) = differences("valid_loss", {"high": Spread.of([9.0]), "low": Spread.of([1.0, 1.1])}, is_loss=True)
    assert (found.better, found.margin, found.within_noise) == ("low", None, None)
