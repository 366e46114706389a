# A tiny detector learns three shapes, offline, on two hosts. It needs the image, for Horovod.
name: shapes
model: faster-rcnn
hosts: 2
channels:
  coco: data # drawn by make_shapes.py
hyperparameters:
  backbone: tiny
  pyramid_width: 32
  image_size: 96
  use_conv: false
  proposals: 64
  rois_per_image: 32
  batch_size_per_device: 2
  base_learning_rate: 0.04
  max_grad_norm: 5
  warmup_steps: 30
  schedule: cosine
  schedule_epoch_steps: 23
  max_steps: 300
  validate_frequency: 150
  checkpoint_frequency: 150
sagemaker:
  instance_type: ml.m5.xlarge
