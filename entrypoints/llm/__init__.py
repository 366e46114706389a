"""Fine-tunes a causal language model: on answers, on plain text or on preferences."""
