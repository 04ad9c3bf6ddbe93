"""From a planned stage to the graph that runs it. `lower.py` has the order of the passes."""
