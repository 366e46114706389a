# A tiny ALBERT learns toy stories, offline, on two hosts. It needs the image, for Horovod.
name: toy-stories
model: albert
hosts: 2
channels:
  training: data # written by make_text.py
hyperparameters:
  model_size: tiny
  max_seq_length: 32
  max_predictions_per_seq: 5
  batch_size: 16
  gradient_accumulation_steps: 1
  optimizer: adam
  learning_rate: 2e-3
  warmup_steps: 30
  total_steps: 300
  log_frequency: 50
sagemaker:
  instance_type: ml.m5.xlarge
