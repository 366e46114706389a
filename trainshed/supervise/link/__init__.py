"""How the hosts' `train` processes find each other, and what they say."""
