# The other dependencies are listed once, in pyproject.toml.
name: faultlib
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11
  - pip
  - pytorch-cpu>=2.5.1
  - pip:
      - -e .
