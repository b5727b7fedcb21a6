"""Sphinx settings. Build with: python -m sphinx -W docs docs/_build"""

import sys
from pathlib import Path

from chainer_mgpu import __version__, classification, detection

sys.path.append(str(Path(__file__).parent))  # for flag_tables

# autodoc lists a module with dir(), which lacks the names that resolve on first use.
for package in (classification, detection):
    vars(package).update({name: getattr(package, name) for name in package.__all__})

project = "chainer-mgpu"
author = "The chainer-mgpu contributors"
copyright = f"2026, {author}"
release = version = __version__

extensions = ["sphinx.ext.autodoc", "sphinx.ext.napoleon", "flag_tables"]
exclude_patterns = ["_build"]
default_role = "literal"  # docstrings write an argument as `name`
highlight_language = "text"
autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_inherit_docstrings = False  # Chainer's refer to pages that this manual lacks
smartquotes = False  # they would make a dash of the two hyphens before a flag
html_theme_options = {"page_width": "1100px"}
