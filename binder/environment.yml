# The lab for Binder and repo2docker. A CPU build of PyTorch brings no Triton, so pip adds it.
name: triton-lab-book
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pytorch-cpu>=2.11
  - pip
  - pip:
      - triton==3.7.1
      - jupyterlab==4.7.0
      - ipykernel==7.4.0
      - ipywidgets==8.1.9
      - matplotlib==3.11.2
      - nbval==0.11.0
