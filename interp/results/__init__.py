"""The numbers of a result, the rules that decide what they show, and the files that keep them."""
