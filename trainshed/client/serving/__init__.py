"""Serves a job's model: on this machine, at an endpoint, or in a transform job."""
