# The sidebar of the web edition.
root: README
subtrees:
  - caption: The book
    entries:
      - glob: notebooks/*
  - caption: The manual
    entries:
      - glob: docs/*
  - caption: The project
    entries:
      - file: CHANGELOG
      - file: CONTRIBUTING
