"""How this host's ranks are started: directly, or in the places that mpirun makes for them."""
