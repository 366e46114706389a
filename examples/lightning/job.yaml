# A small network learns handwritten digits, offline, with Lightning.
name: digits
script: train.py
distribution: torch # one process for each GPU, on any number of hosts
hyperparameters:
  epochs: 10
  lr: 1e-2
  batch_size: 32
sagemaker:
  instance_type: ml.m5.large
