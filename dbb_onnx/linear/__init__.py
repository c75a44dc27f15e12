"""The linear part of a graph: `graph` finds it by the rules that it is handed, `planner` cuts it, `emit` writes it."""
