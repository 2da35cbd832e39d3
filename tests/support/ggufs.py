"""GGUF files from the makers' own writer."""

import gguf
import numpy as np

Q8_0 = gguf.GGMLQuantizationType.Q8_0


def write(path, step, *, rows=64, name=None, kinds=(Q8_0,), words=2000, alignment=None, **options):
    """Return the first file. Each step changes a few bytes of every tensor, and the name."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_name(name or f"step {step:03}")
    if alignment:
        writer.add_custom_alignment(alignment)
    writer.add_token_list([f"word {number * 7919 % 100_003}" for number in range(words)])
    writer.add_array("nested", [[1, 2], [3]])
    for kind in kinds:
        _, size = gguf.GGML_QUANT_SIZES[kind]
        blocks = np.random.default_rng(int(kind)).integers(0, 256, (rows, 3 * size), np.uint8)
        blocks.reshape(-1)[::97] += np.uint8(step)
        writer.add_tensor(f"blk.{int(kind)}.weight", blocks, raw_dtype=kind)
    writer.add_tensor("norm.weight", np.arange(5, dtype=np.float32) + step)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return min(path.parent.glob(f"{path.stem}*.gguf"))


def files(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.gguf")}
