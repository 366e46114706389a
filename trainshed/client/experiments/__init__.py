"""The day's work with runs and jobs alike: finding, resuming, sweeping and comparing them."""
