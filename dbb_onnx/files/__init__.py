"""Models on disk: reading, external data, and writing that leaves one whole model whenever it stops."""
