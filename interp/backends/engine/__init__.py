"""The transformer's arithmetic as plain functions over a model's own weights, and the incremental replay."""
