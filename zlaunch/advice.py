"""The cause of a library's error, and its fix, recognized by its message. docs/errors.md lists them."""

import re

from zlaunch.compat.versions import libraries, to_install

_SMALLER_STEPS = (
    "set zero.resident: false, lower train.micro_batch_size or data.max_length, "
    "or set train.gradient_checkpointing: true"
)
_LESS_RAM = (
    f"On CPU ranks, {_SMALLER_STEPS}. On GPUs, use less zero.offload, which needs more RAM, not less. "
    "So does zero.offload_activations. `zlaunch plan` shows what takes the memory."
)
_FULL_GPU = (
    r"CUDA (error: )?out of memory|Cuda failure.*out of memory|CU(BLAS|DNN)_STATUS_ALLOC_FAILED|OutOfMemoryError"
)
_TIMEOUT = r"Timed out waiting \d+ms|seconds waiting for clients|collective operation timeout"
_BROKEN_CODE = r"(Syntax|Indentation|Import|ModuleNotFound|Name|NotImplemented)Error: "
# The first that matches counts: full shared memory also says "No space left", and any death makes others time out.
_ADVICE = {
    _FULL_GPU: (
        f"The GPU's memory is full. See that no other program holds it (nvidia-smi). Then {_SMALLER_STEPS}, "
        "or zero.offload. For long rows, see train.tiled_mlp, zero.sequence_parallel and zero.offload_activations. "
        "`zlaunch plan` shows what takes the memory."
    ),
    r"shared memory segment|/dev/shm|Bus error": (
        "Shared memory (/dev/shm) is probably full. In Docker, add --shm-size=8g or --ipc=host."
    ),
    r"can(no|')t allocate memory|\bMemoryError|bad_alloc|out of memory": f"The RAM is full. {_LESS_RAM}",
    r"No space left|Disk quota exceeded|Not enough disk space": (
        "A disk is full. Make room, or move what zlaunch writes to a larger one: `output` takes the run, HF_HOME the "
        "downloads and caches, and TMPDIR the scratch files. `zlaunch doctor` shows their free space."
    ),
    r"torch\.func.*saved tensor hooks": (
        "Where weights are gathered, zlaunch needs those hooks. Use torch.autograd.grad, or set zero.stage: 2."
    ),
    r"driver.*(too old|insufficient)|no kernel image is available|Found no NVIDIA driver": (
        "This build of PyTorch does not suit the GPU or its driver. Install the one for the CUDA version that "
        "nvidia-smi shows, or update the driver."
    ),
    r"InductorError|BackendCompilerFailed|TorchDynamoError|TorchRuntimeError": (
        "torch.compile failed on this model. Set train.compile: false; the run continues from its checkpoint."
    ),
    r"Failed to find C compiler|Python\.h: No such file|cuda_utils|triton.*CompilationError": (
        "Triton could not compile a kernel. Install a C compiler and Python's headers (apt install gcc python3-dev), "
        "or set train.liger: false."
    ),
    r"Error building extension|ninja (is required|not being)|Unable to JIT load|unable to compile CUDA op"
    r"|CUDAMismatchException|ds_opt_adam|Command '\[[^]]*([cg]\+\+|nvcc|ninja)'": (
        "An op could not be compiled, which takes g++, ninja and the CUDA toolkit of PyTorch's own CUDA version; "
        "`zlaunch doctor` checks them. zlaunch itself needs no compiled op: in a script, use torch.optim.AdamW in "
        "place of FusedAdam or DeepSpeedCPUAdam."
    ),
    r"used a DP world size of": (
        "Below stage 3, DeepSpeed's checkpoints are tied to their number of ranks, and zlaunch has no "
        "`load_universal`. Resume with the launch.processes that wrote it, or start a new run from its weights, "
        "which `zlaunch export CHECKPOINT` gives."
    ),
    _TIMEOUT: "A rank waited too long for another. See launch.timeout.",
}


def advice(error: str) -> str:
    """The cause and the fix, ready for another sentence to follow. It is empty if none is known."""
    for pattern, text in _ADVICE.items():
        if re.search(pattern, error, re.IGNORECASE):
            return f"{text} "
    if suspects := [library for library in libraries() if not library.is_supported]:
        return f"An unsupported version may be the cause. {to_install(suspects)}\n"
    return ""


def is_full_gpu(error: str) -> bool:
    return bool(re.search(_FULL_GPU, error, re.IGNORECASE))


def would_recur(error: str) -> bool:
    """Whether the cause is one that stays until the user fixes it, so that a restart is useless."""
    known = any(re.search(pattern, error, re.IGNORECASE) for pattern in _ADVICE.keys() - {_TIMEOUT})
    return known or bool(re.match(_BROKEN_CODE, error))


def explain_unexpected(error: BaseException) -> str:
    """The error, and on the next line any advice. Libraries often hide the cause under an error of their own."""
    what = f"{type(error).__name__}: {error}"
    cause = error.__cause__
    if cause and str(cause) not in what:
        what += f" ({type(cause).__name__}: {cause})"
    return f"{what}\n{advice(what)}"


def explain_sigkill(rank: int) -> str:
    return f"Rank {rank} was killed (SIGKILL), most often by the system when it runs out of RAM. {_LESS_RAM}"
