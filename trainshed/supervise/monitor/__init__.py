"""What is watched while the ranks run."""
