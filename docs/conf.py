"""Sphinx configuration. The package must be installed."""

from importlib.metadata import version as installed_version

project = "pymc-stein"
release = installed_version(project)

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 3

autodoc_default_options = {"members": True}
autodoc_member_order = "alphabetical"
autodoc_typehints = "none"
napoleon_google_docstring = False
# Only this style reads two names on one line.
napoleon_custom_sections = [("Attributes", "params_style")]
napoleon_use_rtype = False

html_theme = "furo"
html_title = project
html_show_copyright = False
