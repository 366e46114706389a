"""Trains slowly enough to be interrupted, and exports the weights."""

import os
import time

import fits
import numpy as np


def on_step():
    print("took a step")
    time.sleep(0.02)


fit = getattr(fits, os.environ["SM_HP_FIT"])
weights = fit(int(os.environ["SM_HP_EPOCHS"]), 32, on_step)
if fits.RANK == 0:
    np.savez(f"{os.environ['SM_MODEL_DIR']}/weights.npz", *weights)
