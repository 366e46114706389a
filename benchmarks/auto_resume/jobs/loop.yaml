script: train.py
source: .
distribution: torch
hosts: 2
hyperparameters: {fit: loop, epochs: 12}
