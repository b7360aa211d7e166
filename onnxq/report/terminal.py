"""The terminal texts that `cli` and `api` call by name."""

from onnxq.report.comparison import comparison_text
from onnxq.report.summary import summary_text
from onnxq.results.summary import SavedFiles, Summary

__all__ = ["brief_text", "comparison_text", "summary_text"]


def brief_text(summary: Summary, saved: SavedFiles) -> str:
    """`summary_text` without the details."""
    return summary_text(summary, saved, verbose=False)
