# A tiny LayoutLMv3 learns to tag the seller, date and amount of toy invoices, offline.
name: toy-invoices
model: layoutlm
channels: # written by make_invoices.py
  textract: data/textract
  images: data/images
  train: data/train
  validation: data/validation
  model_name_or_path: data/models
hyperparameters:
  config_name: tiny-layoutlmv3 # a folder in the model's channel; there are no weights
  num_labels: 4
  textract_prefix: textract
  images_prefix: images
  learning_rate: 3e-3
  num_train_epochs: 10
sagemaker:
  instance_type: ml.m5.xlarge
