# A small transformer learns a toy grammar, offline, on two hosts.
name: toy-translation
image: trainshed:cpu
model: fairseq
hosts: 2
channels:
  training: data # written by make_corpus.py
hyperparameters:
  source-lang: de
  target-lang: en
  bpe-operations: 300
  arch: transformer
  encoder-layers: 2
  decoder-layers: 2
  encoder-embed-dim: 64
  encoder-ffn-embed-dim: 128
  encoder-attention-heads: 4
  decoder-attention-heads: 4
  encoder-normalize-before: true
  decoder-normalize-before: true
  share-all-embeddings: true
  dropout: 0
  optimizer: adam
  lr: 5e-3
  lr-scheduler: inverse_sqrt
  warmup-updates: 60
  max-tokens: 300
  max-epoch: 8
  log-interval: 50
sagemaker:
  instance_type: ml.m5.xlarge
