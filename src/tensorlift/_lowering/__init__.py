"""From a planned stage to the graph that runs it. `program.py` has the order of the passes."""
