from .files import render_notebook_html, write_report
from .terminal import print_report

__all__ = ["print_report", "render_notebook_html", "write_report"]
