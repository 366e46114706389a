script: train.py
source: .
distribution: mpi
hosts: 2
hyperparameters: {fit: horovod, epochs: 12}
