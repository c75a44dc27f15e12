"""From linear nodes to merged ones: `links` finds them, `planner` chooses where to cut, `emit` writes the result."""
