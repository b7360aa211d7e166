"""Views of results: terminal text, in a module for each kind of result, and the HTML report.

Importing the package makes every result print as its command does.
"""

from onnxq.report import check, comparison, plan, sensitivity, speed, summary  # noqa: F401  (each registers its text)
