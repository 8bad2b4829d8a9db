"""Ablation, patching, attribution and attention of one model on one page."""

from analyses.report.compute import report

__all__ = ["report"]
