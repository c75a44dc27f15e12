"""What several passes share. No pass is defined here."""
