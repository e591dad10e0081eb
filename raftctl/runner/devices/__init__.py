"""This node's GPUs and counted resources. `statemachine/model/devices.py` has the cluster's side.

- `holders.py` gives each task the devices that it was granted, once their last holder is gone. Read it first.
- `nvidia.py` finds the GPUs, and knows the interfaces of CUDA and of the NVIDIA Container Toolkit.
"""
