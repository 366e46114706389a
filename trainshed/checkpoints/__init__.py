"""The checkpoint store of the built-in models and of users' scripts.

A script's Python may lack trainshed and load this by its path. So it imports only the standard
library, and the rest of trainshed only by relative names.
"""
