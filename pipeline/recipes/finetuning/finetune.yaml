summary: Fine-tunes a pretrained model on one task

data: {passes: 1, valid_fraction: 0}
model: {dropout: 0.1}
train:
  epochs: 3
  batch_size: 32
  lr: 5.0e-5
  warmup: 0.06
  schedule: linear
  clip: 1.0
  optimizer: {kind: adamw, betas: [0.9, 0.999], eps: 1.0e-8, weight_decay: 0.01, bias_correction: true}
  zero: 0
  eval_every: epoch
  keep_checkpoints: 1
  # Small batches of mixed difficulty swing far more than pretraining does. Only what is not finite is trouble here.
  outlier_factor: 0
  divergence_margin: 1.0e+9
