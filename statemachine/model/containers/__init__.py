"""The cluster-wide state for containers: image names, registries, unused images and the container network.

Read `registries.py` first for images, or `subnets.py` for addresses. Running a container is the runner's job, in
`raftctl/runner/drivers/containers/`. These modules may import the kernel and the rest of the model. `image_names.py`
imports no tables, because job specs import it.
"""
