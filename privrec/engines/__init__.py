"""Grids that carry messages between the server and its clients."""
