# A tiny vision transformer learns handwritten digits, offline, with transformers' Trainer.
name: digits
script: train.py
distribution: torch # one process for each GPU, on any number of hosts
hyperparameters:
  epochs: 10
  lr: 3e-3
  batch_size: 32
sagemaker:
  instance_type: ml.m5.large
