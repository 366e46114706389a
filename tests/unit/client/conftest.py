from support.client import own_surroundings, stubs, write  # noqa: F401
