"""The analyses' command line: arguments, opening a MODEL, and comparing several. It knows no technique by name."""
