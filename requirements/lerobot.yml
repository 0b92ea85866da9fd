# LeRobot needs Python 3.12, and PyPI's torchcodec needs a CUDA build of torch.
channels: [conda-forge]
dependencies:
  - python=3.12
  - pip
  - pytorch-cpu
  - torchcodec=0.10=cpu*
  - torchvision=*=cpu*
