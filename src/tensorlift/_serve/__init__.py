"""`load`: choose an engine for each stage, and run a model in this process."""
