"""Convert to float16: by rule in `hazards`, then by measuring in `gauge`. `choice` joins the two."""
