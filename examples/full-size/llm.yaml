# Qwen2.5 7B learns your conversations, with all its weights sharded over 8 A100s of 40 GB.
# It has not been run. Replace the role and the bucket: see docs/sagemaker.md.
name: llm-qwen-7b
image: trainshed:gpu
model: llm
channels:
  training: s3://example-bucket/conversations/
hyperparameters:
  model_name_or_path: Qwen/Qwen2.5-7B-Instruct
  fsdp: full_shard
  gradient_checkpointing: true
  packing: true
  max_length: 4096
  per_device_train_batch_size: 2
  num_train_epochs: 2
  learning_rate: 1e-5
  lr_scheduler_type: cosine
  warmup_ratio: 0.03
  eval_steps: 200
sagemaker:
  instance_type: ml.p4d.24xlarge
  role: arn:aws:iam::123456789012:role/SageMakerRole
  output: s3://example-bucket/
  checkpoints: true
