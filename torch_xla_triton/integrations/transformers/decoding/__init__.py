"""Text generation with transformers, as two compiled graphs: the prompt's, and each token's."""
