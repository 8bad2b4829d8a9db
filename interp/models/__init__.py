"""What a model is: its config, sites, weights and tokenizer, and how each version of TransformerLens runs it."""
