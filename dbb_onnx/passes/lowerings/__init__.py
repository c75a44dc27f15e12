"""Spellings that suit a target. They run once the graph has settled, and need not lower the measure."""
