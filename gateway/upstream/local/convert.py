"""SmolLM2's published weights (bfloat16 safetensors) as an 8-bit GGUF file for llama.cpp, with no need of torch."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import msgspec
import numpy as np
from numpy.typing import NDArray

Tensor = NDArray[np.float32]


def convert(config_file: Path, tokenizer_file: Path, weights_file: Path, target: Path) -> None:
    config = msgspec.json.decode(config_file.read_bytes())
    writer = gguf.GGUFWriter(target, arch="llama")
    _add_dimensions(writer, config)
    _add_tokenizer(writer, msgspec.json.decode(tokenizer_file.read_bytes()), config)
    _add_weights(writer, weights_file, config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _head_size(config: dict[str, Any]) -> int:
    return int(config["hidden_size"] // config["num_attention_heads"])


def _add_dimensions(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_dimension_count(_head_size(config))
    writer.add_rope_freq_base(config["rope_theta"])


def _add_tokenizer(writer: gguf.GGUFWriter, tokenizer: dict[str, Any], config: dict[str, Any]) -> None:
    ids = tokenizer["model"]["vocab"]
    tokens = sorted(ids, key=ids.__getitem__)
    control = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in control else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)


def _add_weights(writer: gguf.GGUFWriter, weights_file: Path, config: dict[str, Any]) -> None:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    eight_bits = gguf.GGMLQuantizationType.Q8_0
    for published_name, tensor in _read_safetensors(weights_file):
        name = f"{names[published_name.removesuffix('.weight')]}.weight"
        if name.endswith(("attn_q.weight", "attn_k.weight")):
            tensor = _pair_rotary_rows(tensor, _head_size(config))
        if tensor.ndim == 1:
            writer.add_tensor(name, tensor)
        else:
            writer.add_tensor(name, gguf.quantize(tensor, eight_bits), raw_dtype=eight_bits)


def _pair_rotary_rows(tensor: Tensor, head_size: int) -> Tensor:
    """transformers rotates each row of a head's first half with one of its second; llama.cpp rotates neighbours."""
    halves = tensor.reshape(-1, 2, head_size // 2, tensor.shape[1])
    return halves.transpose(0, 2, 1, 3).reshape(tensor.shape)


def _read_safetensors(file: Path) -> Iterator[tuple[str, Tensor]]:
    """The safetensors library cannot give bfloat16 to numpy, which lacks the type. It is a float32's upper half."""
    with file.open("rb") as stream:
        header_size = int.from_bytes(stream.read(8), "little")
        header = msgspec.json.decode(stream.read(header_size))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            start, end = entry["data_offsets"]
            stream.seek(8 + header_size + start)
            upper_halves = np.frombuffer(stream.read(end - start), dtype="<u2").astype(np.uint32)
            yield name, (upper_halves << 16).view(np.float32).reshape(entry["shape"])
