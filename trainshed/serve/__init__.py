"""The `serve` executable: SageMaker's hosting and batch transform contracts."""
