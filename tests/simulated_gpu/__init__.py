"""Gives a CPU build of torch "cuda" devices and an "nccl" backend. README.md says what that shows."""


def install():
    """Call it before anything imports torch, which asks only once whether it has CUDA."""
    from tests.simulated_gpu import native  # noqa: F401, I001 (loads the library)
    from tests.simulated_gpu import cuda, kernels, nccl, observer

    observer.install()
    cuda.install()
    kernels.install()
    nccl.install()
