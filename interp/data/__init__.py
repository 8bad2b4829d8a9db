"""Examples: the `Batch`, and how text, files and token ids become one."""
