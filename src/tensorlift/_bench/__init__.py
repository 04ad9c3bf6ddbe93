"""`bench`: measure one model or two, each in a process of its own."""
