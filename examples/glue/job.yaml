# A tiny BERT learns to tell praise from complaints, offline, with one stage on each of two hosts.
name: toy-reviews
model: glue
hosts: 2
channels:
  training: data # written by make_data.py
hyperparameters:
  config_name: tiny-bert # a folder in the channel; there are no weights
  learning_rate: 2e-3
  num_train_epochs: 4
  per_device_train_batch_size: 16
  mp_parameters: {partitions: 2, microbatches: 2}
sagemaker:
  instance_type: ml.m5.xlarge
