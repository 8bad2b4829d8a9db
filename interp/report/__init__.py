"""Results as pages and as notebook output."""
