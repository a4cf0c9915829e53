name: narrowlab
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pip
  - pip:
      # Brings torch, triton, torchao, optimum-quanto, jupyterlab, ipywidgets, plotly and papermill.
      - --editable .
