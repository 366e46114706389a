script: train.py
source: .
distribution: torch
hosts: 2
hyperparameters: {fit: lightning, epochs: 12}
