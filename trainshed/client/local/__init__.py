"""Runs on this machine, in containers or as processes, with stand-ins for SageMaker."""
