"""From a plain record of how a process ended to the reason that a user reads."""
