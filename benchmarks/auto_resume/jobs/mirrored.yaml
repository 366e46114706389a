script: train.py
source: .
distribution: mirrored
hosts: 2
hyperparameters: {fit: mirrored, epochs: 12}
