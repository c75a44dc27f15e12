"""What a run did and left, worked out from its graphs for the report. Nothing here edits a graph."""
