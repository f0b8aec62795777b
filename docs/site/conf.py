"""Sphinx's settings for the web edition, which `make site` builds from the repository's root."""

import os

# GitHub Actions sets these. A build with no repository (as owner/name) has no links to one.
_repository = os.environ.get("GITHUB_REPOSITORY", "")
_commit = os.environ.get("GITHUB_SHA", "HEAD")

project = html_title = "The Triton lab book"
extensions = ["myst_nb", "sphinx_copybutton", "sphinx_external_toc"]
external_toc_path = "docs/site/contents.yml"
include_patterns = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "docs/*", "notebooks/*.ipynb"]
exclude_patterns = [".*", "build"]

myst_heading_anchors = 4
smartquotes = False  # It would turn the two hyphens of an option into a dash.
nb_execution_mode = "off"
nb_render_image_options = {"alt": "The picture that the cell above draws"}
nb_render_markdown_format = "myst"  # CommonMark has no tables.

html_theme = "sphinx_book_theme"
html_theme_options = {
    "announcement": (
        "Nothing runs on these pages. To run the book live, with or without a GPU: "
        '<b>pip install ".[lab]"</b> in a clone, and then <b>labkit lab DIR</b>.'
    ),
    "footer_content_items": [],
    "home_page_in_toc": True,
    "navbar_persistent": [],  # The sidebar has the search box already.
}
if _repository:
    html_theme_options |= {
        "announcement": (
            f"{html_theme_options['announcement']} Or "
            f'<a style="color: inherit" href="https://mybinder.org/v2/gh/{_repository}/{_commit}'
            '?urlpath=lab/tree/notebooks/00_start_here.ipynb">open it on Binder</a>.'
        ),
        "repository_url": f"https://github.com/{_repository}",
        "repository_branch": _commit,
        "use_repository_button": True,
        "launch_buttons": {
            "binderhub_url": "https://mybinder.org",
            "notebook_interface": "jupyterlab",
        },
    }
