"""What the models on TensorFlow and Horovod have in common."""
