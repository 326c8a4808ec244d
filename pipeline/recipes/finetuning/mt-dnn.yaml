summary: Fine-tunes one pretrained encoder on several tasks at once (Liu et al., 2019)
extends: finetune

finetune: {answer_steps: 5}
train:
  epochs: 5
  warmup: 0.1
  optimizer: {kind: adamax, weight_decay: 0}
