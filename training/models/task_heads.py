"""The fine-tuning heads and their losses. T = tokens, M = targets, H = width, C = classes."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.config.schema import Config
from pipeline.config.tasks import POOLED, Task
from pipeline.shards.marks import SPECIAL
from pipeline.tasks.examples import END, START
from training.data.batch import Batch, keys_at
from training.layers.block import ACTIVATIONS
from training.layers.cross_entropy import Score
from training.layers.dropout import FusedDropout, dropout
from training.layers.grid import Grid
from training.layers.norms import layer_norm
from training.layers.regions import region

_STEP_DROPOUT = 0.1


class Head(nn.Module):
    """The usual task head, shaped as in the transformers class of its family so that it can be exported."""

    def __init__(self, config: Config, task: Task, width: int) -> None:
        super().__init__()
        model, is_causal, is_frozen = (
            config.model,
            config.objective.is_decoder,
            config.finetune.features,
        )
        self.task, self.dropout = task, FusedDropout(model.dropout)
        is_modern = config.objective.is_encoder and config.transformer.norm == "pre" and not is_frozen
        self.activate = ACTIVATIONS[config.transformer.activation] if is_modern else torch.tanh
        if config.objective.is_encoder and config.transformer.pooler_activation == "relu":
            self.activate = ACTIVATIONS["relu"]
        has_dense = is_modern or is_frozen or (task.task in POOLED and not is_causal)
        self.dense = nn.Linear(width, width, not is_modern or config.transformer.bias) if has_dense else None
        self.norm = layer_norm(config.transformer) if is_modern else None
        has_bias = has_dense or task.task not in ("classify", "regress", "rank")
        self.out = nn.Linear(width, len(task.labels) or (2 if task.task == "span" else 1), has_bias)

    def forward(self, states: Tensor, batch: Batch) -> Tensor:
        """Returns the outputs for the targets' states: [M, H] to [M, C], or for both orders [M / 2, C]."""
        outputs = self._answer(states, self.dropout.draw(states, keys_at(batch.token_keys, batch.target_indices)))
        return outputs.view(-1, 2, outputs.shape[1]).sum(1) if self.task.both_orders is True else outputs

    @region
    def _answer(self, states: Tensor, noise: Tensor | None) -> Tensor:
        if self.dense is not None:
            states = self.activate(self.dense(states))
            states = states if self.norm is None else self.norm(states)
        return self.out(self.dropout(states, noise)).float()


class AnswerNetwork(nn.Module):
    """MT-DNN's stochastic answer network.

    A summary of the second text attends to the first for several steps, and answers at each.
    """

    def __init__(self, config: Config, task: Task, width: int) -> None:
        super().__init__()
        self.steps, self.dropout = config.finetune.answer_steps or 0, config.model.dropout
        self.summary, self.query = nn.Linear(width, 1, bias=False), nn.Linear(width, width)
        self.cell, self.out = nn.GRUCell(width, width), nn.Linear(4 * width, len(task.labels))

    def forward(self, states: Tensor, batch: Batch) -> Tensor:
        """Returns the log of the steps' mean probabilities, [M, C], from all the states [T, H]."""
        grid = Grid.of_tokens(batch)
        separators = grid.pad((batch.marks & SPECIAL != 0) & (batch.positions > 0)).long()
        rows, is_token = grid.pad(states), grid.pad(torch.ones_like(batch.positions, dtype=torch.bool))
        in_second = separators.cumsum(1) - separators > 0

        def attend(scores: Tensor, visible: Tensor) -> Tensor:
            weights = scores.float().masked_fill(~(visible & is_token), -1e30).softmax(1)
            return torch.einsum("rs,rsh->rh", weights.to(rows.dtype), rows)

        state, answers = attend(self.summary(rows)[..., 0], in_second), []
        for step in range(1, self.steps + 1):
            read = attend(torch.einsum("rh,rsh->rs", self.query(state).to(rows.dtype), rows), ~in_second)
            features = torch.cat([read, state, (read - state).abs(), read * state], 1)
            answers.append(self.out(dropout(features, self.dropout, self.training)).float().log_softmax(1))
            if step < self.steps:
                state = self.cell(read, state).to(rows.dtype)
        kept = torch.rand(self.steps, len(rows), 1, device=rows.device) >= _STEP_DROPOUT * self.training
        kept = kept | ~kept.any(0)
        mean = torch.stack(answers).masked_fill(~kept, -torch.inf).logsumexp(0) - kept.sum(0).log()
        return mean[batch.sequence_of(batch.target_indices)]


def count_predictions(task: Task, batch: Batch) -> int:
    """Returns the count that a task's loss is averaged over: targets in `tag` and `seq2seq`, and else examples."""
    return (
        len(batch.target_indices) if task.task in ("tag", "seq2seq") else int((batch.target_offsets.diff() > 0).sum())
    )


def score_outputs(task: Task, outputs: Tensor, batch: Batch) -> Score:
    """Returns the summed loss of a task head's outputs, and which predictions are right."""
    assert batch.target_values is not None
    answers = batch.target_values[:: 2 if task.both_orders is True else 1]
    if task.task == "regress":
        return Score(F.mse_loss(outputs[:, 0], answers, reduction="sum"), outputs.new_full((1,), torch.nan))
    if task.task in ("classify", "tag"):
        return Score(F.cross_entropy(outputs, answers.long(), reduction="sum"), outputs.argmax(1) == answers)
    grid = Grid.of_targets(batch)
    if task.task != "span":
        return _among_row(outputs[:, 0], answers.clamp(0), grid)
    start, end = (
        _among_row(outputs[:, i], (batch.target_ids & bit != 0).float(), grid) for i, bit in enumerate((START, END))
    )
    return Score((start.loss + end.loss) / 2, start.hits & end.hits)


def _among_row(scores: Tensor, relevance: Tensor, grid: Grid) -> Score:
    """Cross-entropy over each row's targets, against their shares of its relevance. Both are [M]."""
    is_target = grid.pad(torch.ones_like(relevance, dtype=torch.bool))
    rows, wanted = grid.pad(scores).masked_fill(~is_target, -1e30), grid.pad(relevance)
    shares = wanted / wanted.sum(1, keepdim=True).clamp(min=1e-30)
    return Score(-(shares * rows.log_softmax(1)).sum(), wanted.gather(1, rows.argmax(1, keepdim=True))[:, 0] > 0)
