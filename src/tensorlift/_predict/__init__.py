"""`predict`: run files through a model, in parts that outlive a killed run."""
