# Checks each device, measures allreduce between the hosts, and names a slow one.
name: selftest
model: selftest
hosts: 3
hyperparameters:
  seconds: 9
sagemaker:
  instance_type: ml.m5.xlarge
