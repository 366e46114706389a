"""A small project whose script trains by steps, saves, resumes, and waits or fails when told to."""

JOB = """
    name: toy
    script: main.py
    hyperparameters: {lr: 1e-1, steps: 3}
    channels: {words: data}
    sagemaker: {instance_type: ml.m5.large}
"""
SCRIPT = """
    import argparse, os, pathlib, time
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float)
    for name in ("--steps", "--fail_at", "--weight_bytes"):
        parser.add_argument(name, type=int, default=0)
    options, _ = parser.parse_known_args()
    model = pathlib.Path(os.environ["SM_MODEL_DIR"])
    saved = model.parent / "checkpoints" / "step"
    first = int(saved.read_text()) if saved.exists() else 0
    words = pathlib.Path(os.environ["SM_CHANNEL_WORDS"], "words").read_text()
    print("from step", first, words, "token of", len(os.environ.get("HF_TOKEN", "")))
    for step in range(first + 1, options.steps + 1):
        if step == options.fail_at:
            raise ValueError("a bad batch")
        print(f"metrics: step={step} val_loss={abs(options.lr - 0.3) + 1 / step:.4f} pace={step}")
        saved.write_text(str(step))
        if os.environ.get("WAIT_AT_LR") == str(options.lr) and not first:
            print("waiting")
            time.sleep(600)
    weights = f"lr={options.lr}".encode() + bytes(options.weight_bytes)
    (model / "weights").write_bytes(weights)
    saved.with_name("weights").write_bytes(weights)
"""
