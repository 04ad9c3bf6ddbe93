"""A plan or a report as one HTML page."""

from tensorlift._report.page.file import check_path, write

__all__ = ["check_path", "write"]
