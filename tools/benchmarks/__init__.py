"""Each benchmark runs its references and the product in turn, in one run."""
