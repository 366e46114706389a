"""Serves a plain transformers folder."""
