"""What several techniques share: the evaluator, options, and the evidence that reports show."""
