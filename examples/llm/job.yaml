# A tiny Llama learns to confirm orders, offline, with half of its weights on each of two hosts.
name: toy-orders
model: llm
hosts: 2
channels:
  training: data # written by make_chats.py
hyperparameters:
  config_name: tiny-llama # a folder in the channel; it has no weights, so training starts from scratch
  fsdp: full_shard
  learning_rate: 5e-3
  num_train_epochs: 12
  per_device_train_batch_size: 8
sagemaker:
  instance_type: ml.m5.xlarge
