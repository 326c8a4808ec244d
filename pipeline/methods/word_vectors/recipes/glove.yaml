summary: Word vectors fitted to the logarithms of co-occurrence counts (Pennington et al., 2014)
extends: word2vec

data: {seq_len: 4096}  # 2,048 cells
objective: {kind: cooccurrence}
model: {kind: glove}
train: {eval_examples: 128}

sizes:
  tiny:
    train: {epochs: 3, batch_size: 16}
  mini:
    train: {epochs: 5, batch_size: 32, lr: 0.03, optimizer: {betas: [0.9, 0.999]}}
  small:
    train: {epochs: 15, batch_size: 32}
  base:
    train: {epochs: 50, batch_size: 128}
  large:
    train: {epochs: 100, batch_size: 256}
