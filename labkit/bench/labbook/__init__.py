"""The lab book: a file of measurements, with the reader's predictions and notes.

`records` is the file's format, and `entries` groups its lines as the reader saved them. `display`
shows an entry as text or HTML, `comparisons` says what it is drawn against, and `export` writes a
whole book as one page. None needs Jupyter.
"""
