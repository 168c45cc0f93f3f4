import hashlib

from safetensors.torch import load_file


def tensors_in(folder):
    """By key, under the subfolder that holds them."""
    return {
        "/".join([*file.parent.relative_to(folder).parts, key]): value.clone()  # not a mapping of the file
        for file in folder.rglob("*.safetensors")
        if file.name != "comfyui.safetensors" and "-step-" not in file.name
        for key, value in load_file(file).items()
    }


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and "logs" not in path.relative_to(folder).parts)
    return {str(path.relative_to(folder)): hashlib.sha1(path.read_bytes()).hexdigest() for path in files}


def flip_a_bit(file, at=-1):
    data = bytearray(file.read_bytes())
    data[at] ^= 1
    file.write_bytes(data)
