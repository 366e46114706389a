script: train.py
source: .
distribution: torch
hosts: 2
hyperparameters: {fit: trainer, epochs: 12}
