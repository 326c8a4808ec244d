summary: Word vectors from neighbouring words, by CBOW or skip-gram with negative sampling (Mikolov et al., 2013)

tokenizer: {vocab_size: 100000, algorithm: words, lowercase: true, min_count: 5}
data: {seq_len: 512, max_passes: 1}  # The loader draws the later passes.
objective: {kind: cbow}
model: {kind: word2vec, size: base}
train:
  epochs: 5
  batch_size: 128
  lr: 0.03
  warmup: 0.01
  clip: 0
  # A rare word's gradient is tiny, as the loss is a mean over the batch.
  optimizer: {eps: 1.0e-8, weight_decay: 0}
  precision: fp32  # The step is bound by memory traffic, to which 16-bit copies only add.
  eval_examples: 512

sizes:
  tiny:
    tokenizer: {vocab_size: 30000}
    model: {width: 50}
    train: {epochs: 1, batch_size: 32}
  mini:
    model: {width: 100}
    # Adam goes over both whole tables in every step, so the batch is large. So few steps need little momentum.
    train: {epochs: 1, batch_size: 256, lr: 0.08, optimizer: {betas: [0.5, 0.999]}}
  small:
    model: {width: 100}
  base:
    tokenizer: {vocab_size: 400000}
    model: {width: 300}
    train: {batch_size: 512, lr: 0.01}
  large:
    tokenizer: {vocab_size: 1000000}
    model: {width: 1000}
    train: {batch_size: 2048, lr: 0.005}
