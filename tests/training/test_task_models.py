"""Every recipe learns the tasks that suit it, and gives what transformers' classes give."""

import numpy as np
import pytest
import torch
import transformers

from pipeline.config.load import open_run
from pipeline.errors import InputError
from pipeline.shards.manifest import Manifest
from preprocess.task_files.reading import read_task
from tests.support import SENTENCE_ENCODERS, TABLES, dropouts
from tests.tasks import KINDS, before_first_step, prepare_finetuning, pretrained, task_of
from tests.training import oracle
from training.data.loader import Loader
from training.evaluation import task_metrics
from training.inference.load_model import load_trained
from training.inference.prediction import predict

WRITERS = {"gpt", "gpt2", "llama", "transformer-xl", "t-dmca", "mass", "unilm", "ulmfit", "siatl"}
ONE_OF_EACH_CLASS = ["bert", "ernie", "ernie2", "roberta", "modernbert", "gpt", "gpt2", "llama", "xlnet"]


def answers(trained, index):
    task = trained.config.tasks[index]
    records = read_task(task.train_file, task).records
    return task, records, list(predict(trained, index, records))


def batches_by_step(root, size=16):
    _, run = open_run(root)
    loader = Loader(Manifest.of(run), run, size, oracle.one_process(size), 0)
    return lambda step: loader.micro_batches(step)[0]


@pytest.mark.long
def test_each_recipe_learns_each_task_by_heart(recipe, prepared, tmp_path):
    """From the files, through the shards, to the decoded answers: a label or a position that is off would show."""
    model, kinds = pretrained(prepared(recipe), tmp_path / "model"), KINDS[: 6 + (recipe in WRITERS)]
    if recipe in SENTENCE_ENCODERS + TABLES:
        with pytest.raises(InputError, match="no layer to fine-tune" if recipe in TABLES else "is used frozen"):
            prepare_finetuning(model, tmp_path / "run", [task_of("classify", tmp_path)])
        return
    if recipe not in WRITERS:
        with pytest.raises(InputError, match=r"does not write text|To go on translating"):
            prepare_finetuning(model, tmp_path / "run", [task_of("seq2seq", tmp_path)])
    plain = [f"{key.replace('__', '.')}=0" for key in dropouts(recipe, 0)]
    if recipe in ("ulmfit", "siatl"):  # Their own ways have their own tests.
        plain += ["phases=[]", "finetune.lm_weight=0", "finetune.head=plain"]
    kinds = {"elmo": ["tag", "choice"], "cove": ["span"], "ulmfit": ["seq2seq"], "siatl": ["tag"]}.get(recipe, kinds)
    # The recipes that only mask differently have the bodies of the others.
    for kind in kinds[:1] if recipe in ("bert-wwm", "spanbert", "ernie", "ernie2", "contrastive") else kinds:
        root = prepare_finetuning(model, tmp_path / kind, [task_of(kind, tmp_path)], *plain)
        trained = before_first_step(root)
        batch_at = batches_by_step(root, Manifest.of(open_run(root)[1]).shards[0].examples["train"].file.rows[0])
        optimizer = torch.optim.Adam(trained.whole.parameters(), 4e-3, (0.9, 0.95), fused=True)
        for step in range(600):
            (score,) = trained.whole(batch := batch_at(step)).values()
            (loss := score.loss / sum(trained.whole.counts(batch).values())).backward()
            optimizer.step()
            optimizer.zero_grad()
            if loss < (0.02 if kind == "regress" else 0.15) and (kind == "regress" or score.hits.all()):
                task, records, found = answers(trained, 0)
                if kind == "seq2seq":
                    is_learned = [one.value for one in found] == [record.label[0] for record in records]
                else:
                    scores = task_metrics.score(task, records, [one.value for one in found])
                    is_learned = scores.get("accuracy", scores.get("exact_match")) == 1 or scores.get("mse", 1) < 0.05
                if is_learned:
                    break
        else:
            pytest.fail(f"{kind}: the loss is {loss:.3f}, and the answers are {answers(trained, 0)[2]}")


@pytest.mark.parametrize("recipe", ONE_OF_EACH_CLASS)
def test_exports_give_our_answers_in_transformers(recipe, prepared, tmp_path):
    origin = pretrained(prepared(recipe), tmp_path / "model", randomise=True)
    has_no_class = {"gpt": ("tag", "span"), "llama": ("choice",)}.get(recipe, ())
    for kind in ("classify", "pairs", "regress", "rank", "choice", "tag", "span"):
        if kind in has_no_class:
            continue
        task = task_of(kind, tmp_path) | {"unanswerable": False} if kind == "span" else task_of(kind, tmp_path)
        trained = before_first_step(prepare_finetuning(origin, tmp_path / kind, [task]))
        for parameter in trained.whole.heads.parameters():
            parameter.data += 0.2 * torch.randn_like(parameter)
        model = oracle.in_transformers(trained, tmp_path / kind / "export")
        tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / kind / "export")
        task, records, ours = answers(trained, 0)
        again = list(predict(load_trained(str(tmp_path / kind / "export")), 0, records))
        assert again == ours
        for record, answer in zip(records, ours, strict=True):
            with torch.no_grad():
                compare(task, record, answer, model, tokenizer)


def compare(task, record, answer, model, tokenizer):
    def logits(*texts):
        return model(**tokenizer(*texts, return_tensors="pt")).logits[0]

    def close(theirs, ours):
        assert np.allclose(theirs, ours, atol=1e-5, rtol=1e-5), task.task

    if task.task == "classify":
        assert list(model.config.id2label.values()) == task.labels
        close(logits(*record.texts).softmax(0), list(answer.details["probabilities"].values()))
    elif task.task == "regress":
        close(logits(*record.texts) + (logits(*record.texts[::-1]) if task.both_orders else 0), answer.value)
    elif task.task == "rank":
        close([logits(record.texts[0], option).item() for option in record.options], answer.value)
    elif task.task == "choice":
        rows = tokenizer([[record.texts[0], option] for option in record.options], padding=True, return_tensors="pt")
        inputs = {name: values[None] for name, values in rows.items()}
        if "DoubleHeads" in type(model).__name__:
            scores = model(inputs["input_ids"], mc_token_ids=inputs["attention_mask"].sum(-1) - 1).mc_logits
        else:
            scores = model(**inputs).logits
        close(scores[0].softmax(0), answer.details["probabilities"])
    elif task.task == "tag":
        words = tokenizer(list(record.texts), is_split_into_words=True, return_tensors="pt")
        best = model(**words).logits[0].argmax(1)
        assert [task.labels[best[words.word_to_tokens(i).start]] for i in range(len(record.texts))] == answer.value
    elif len((encoded := tokenizer(*record.texts, return_tensors="pt"))["input_ids"][0]) <= tokenizer.model_max_length:
        output, inside = model(**encoded), [i for i, part in enumerate(encoded.sequence_ids()) if part == 1]
        spans = [(first, last) for first in inside for last in inside if 0 <= last - first < 30]
        first, last = max(spans, key=lambda span: output.start_logits[0, span[0]] + output.end_logits[0, span[1]])
        start, end = encoded.token_to_chars(first).start, encoded.token_to_chars(last).end
        assert record.texts[1][start:end].strip() == answer.value


@pytest.mark.parametrize("recipe", ["gpt2", "unilm", "mass"])
def test_no_token_of_a_target_is_predicted_from_itself_or_later_ones(recipe, prepared, tmp_path):
    origin = pretrained(prepared(recipe), tmp_path / "model", randomise=True)
    root = prepare_finetuning(origin, tmp_path / "run", [task_of("seq2seq", tmp_path, count=1)])
    model, batch = before_first_step(root).model, batches_by_step(root, 1)(0)
    before, middle = model.logits(batch), len(batch.target_ids) // 2
    place = int(batch.target_indices[middle])
    batch.input_ids[place + 1 :] = 7
    if batch.decoder_ids is not None:
        batch.decoder_ids[middle + 1 :] = 7
    after = model.logits(batch)
    assert batch.input_ids[place] != batch.target_ids[middle]
    assert torch.allclose(before[: middle + 1], after[: middle + 1], atol=1e-6) and not torch.allclose(before, after)


def test_transformers_generates_from_a_seq2seq_export_as_we_do(prepared, tmp_path):
    origin = pretrained(prepared("gpt2"), tmp_path / "model", randomise=True)
    trained = before_first_step(prepare_finetuning(origin, tmp_path / "run", [task_of("seq2seq", tmp_path)]))
    theirs = oracle.in_transformers(trained, tmp_path / "export")
    tokenizer, (_, records, ours) = transformers.AutoTokenizer.from_pretrained(tmp_path / "export"), answers(trained, 0)
    prompt = tokenizer(records[0].texts[0], return_tensors="pt")
    written = theirs.generate(**prompt, max_new_tokens=24, do_sample=False)[0, prompt.input_ids.shape[1] :]
    assert tokenizer.decode(written, skip_special_tokens=True).strip() == ours[0].value != ""


def test_the_auxiliary_loss_is_the_causal_models_own(prepared, tmp_path):
    origin = pretrained(prepared("gpt2"), tmp_path / "model", randomise=True)
    root = prepare_finetuning(origin, tmp_path / "run", [task_of("choice", tmp_path)], "finetune.lm_weight=0.5")
    trained, batch = before_first_step(root), batches_by_step(root)(0)  # Twelve of its rows count for nothing.
    theirs = oracle.in_transformers(load_trained(str(origin)), tmp_path / "export")
    sequences = batch.input_ids.tensor_split(batch.sequence_offsets[1:-1].long())[: len(batch.target_ids)]
    total = sum(theirs(ids[None], labels=ids[None]).loss * (len(ids) - 1) for ids in sequences)
    assert trained.whole.counts(batch) == {"choice_loss": 4, "lm_loss": sum(len(ids) - 1 for ids in sequences)}
    torch.testing.assert_close(trained.whole(batch)["lm_loss"].loss, 0.5 * total)


def test_mt_dnn_steps_train_one_head_and_answer_by_the_mean_of_probabilities(prepared, tmp_path):
    origin = pretrained(prepared("bert"), tmp_path / "model", randomise=True)
    tasks = [task_of(kind, tmp_path) for kind in ("pairs", "classify", "regress", "rank")]
    trained = before_first_step(root := prepare_finetuning(origin, tmp_path / "run", tasks, "recipe=mt-dnn"))
    model, batches = trained.whole, {(one := batches_by_step(root, 4)(step)).task: one for step in range(4)}
    for task in range(4):
        model.zero_grad()
        sum(score.loss for score in model(batches[task]).values()).backward()
        assert [any(one.grad is not None for one in head.parameters()) for head in model.heads] == [
            i == task for i in range(4)
        ]
        assert model.lm.encoder.blocks[0].qkv.weight.grad.any()

    head, batch = model.heads[0], batches[0]
    for parameter in head.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    rows = model.lm.states(batch).tensor_split(batch.row_offsets[1:-1])
    for states, segments, ours in zip(
        rows, batch.segment_ids.tensor_split(batch.row_offsets[1:-1]), model.outputs(batch), strict=True
    ):
        first, second = states[segments == 0], states[segments == 1]
        s, steps = head.summary(second)[:, 0].softmax(0) @ second, []
        for _ in range(5):
            x = (first @ head.query(s)).softmax(0) @ first
            steps.append(head.out(torch.cat([x, s, (x - s).abs(), x * s])).softmax(0))
            s = head.cell(x, s)
        torch.testing.assert_close(ours.exp(), torch.stack(steps).mean(0))
