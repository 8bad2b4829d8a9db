"""Each technique's sentences, tables and figures, made from its result when they are asked for."""
