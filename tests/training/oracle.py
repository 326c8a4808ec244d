"""transformers' models and a plain torch loop, to hold ours to. They see one unpadded sequence at a time."""

from itertools import pairwise

import torch
import torch.nn.functional as F
import transformers

from pipeline.run_folder import open_run
from pipeline.shards.manifest import Manifest
from training.data.loader import Loader
from training.export.folder import export_model
from training.layout import Layout
from training.models import build_model
from training.trained import Trained


def untrained(root, config=None, randomise=False):
    saved, run = open_run(root)
    config = config or saved
    tokenizer = Manifest.of(run).load_tokenizer(run)
    model = build_model(config, tokenizer.vocab_size).eval()
    if randomise:  # Biases and gains too, and large enough that attention matters.
        for parameter in model.parameters():
            parameter.data += 0.2 * torch.randn_like(parameter)
    return Trained(config, 0, model, tokenizer)


def whole_batch(root, step=0, batch_size=8):
    _, run = open_run(root)
    layout = Layout(device="cpu", processes=1, zero=0, precision="fp32", micro_batch_size=batch_size)
    return Loader(Manifest.of(run), run, batch_size, layout, rank=0).micro_batches(step)[0]


def in_transformers(trained, folder):
    export_model(trained, folder)
    name = transformers.AutoConfig.from_pretrained(folder).architectures[0]
    model, report = getattr(transformers, name).from_pretrained(
        folder, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    return model.eval()


def their_logits(model, batch):
    """[targets, vocabulary], and [rows, 2] or None."""
    tokens, pairs = [], []
    for start, end in pairwise(batch.sequence_offsets.tolist()):
        segments = {"token_type_ids": batch.segment_ids[None, start:end]} if model.config.model_type == "bert" else {}
        output = model(input_ids=batch.input_ids[None, start:end], **segments)
        tokens.append(output.get("prediction_logits", output.get("logits"))[0])
        pairs += [output["seq_relationship_logits"][0]] if "seq_relationship_logits" in output else []
    return torch.cat(tokens)[batch.target_indices], torch.stack(pairs) if pairs else None


def their_loss(model, batch):
    tokens, pairs = their_logits(model, batch)
    pair_loss = 0 if pairs is None else F.cross_entropy(pairs, batch.labels["pair_label"])
    return F.cross_entropy(tokens, batch.target_ids) + pair_loss


def plain_loop(model, batches, rates, train):
    """Each step's loss and gradient norm, with Adam written out."""
    adam = train.optimizer
    # [PAD] can be a random replacement. transformers gives its embedding no gradient there; BERT's code does.
    model.get_input_embeddings().padding_idx = None
    (beta1, beta2), parameters = adam.betas, list(model.parameters())
    moments = [(torch.zeros_like(parameter), torch.zeros_like(parameter)) for parameter in parameters]
    losses, norms = [], []
    for step, (batch, rate) in enumerate(zip(batches, rates, strict=True), 1):
        model.zero_grad()
        loss = their_loss(model, batch)
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(parameters, train.clip).item())
        first_fix, second_fix = (1 - beta1**step, 1 - beta2**step) if adam.bias_correction else (1, 1)
        for parameter, (first, second) in zip(parameters, moments, strict=True):
            first.copy_(beta1 * first + (1 - beta1) * parameter.grad)
            second.copy_(beta2 * second + (1 - beta2) * parameter.grad**2)
            decay = adam.weight_decay * parameter.data if parameter.ndim > 1 else 0
            parameter.data -= rate * (first / first_fix / ((second / second_fix).sqrt() + adam.eps) + decay)
    return losses, norms
