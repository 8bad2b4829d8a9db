"""Effects by example, their intervals, and the rules that decide what they show."""
