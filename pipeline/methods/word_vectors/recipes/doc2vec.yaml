summary: A vector for each document, which predicts its words, by PV-DM and PV-DBOW (Le and Mikolov, 2014)
extends: word2vec

data: {valid_fraction: 0}  # A held-out document would get no vector.
objective: {kind: paragraph}
model: {kind: doc2vec}

sizes:
  tiny:
    model: {width: 32}
    train: {epochs: 3}
  mini:
    tokenizer: {vocab_size: 50000}
    model: {width: 64}
    train: {epochs: 5, batch_size: 64, lr: 0.03, optimizer: {betas: [0.9, 0.999]}}
  small:
    train: {epochs: 10}
  base:
    tokenizer: {vocab_size: 100000}
    model: {width: 400}
    train: {epochs: 10, batch_size: 128}
  large:
    tokenizer: {vocab_size: 200000}
    model: {width: 800}
    train: {epochs: 20, batch_size: 256}
