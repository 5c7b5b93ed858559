"""All text and figures of a result: the terminal output, the HTML page, CSV and LaTeX.

Names are imported lazily, so that the terminal output does not wait for the page's dependencies.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
