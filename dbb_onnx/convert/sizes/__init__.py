"""Other sizes for the inputs: `fixing` declares them, and `following` frees those that an exporter has baked in."""
