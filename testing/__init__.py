"""Call a model in a unit test, with no server and no Redis."""
