"""Each technique's sentences and figures, made from its result when they are asked for."""
