"""Builds a model: random weights of a named shape, a folder, or a Hugging Face repository."""

import json
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch

from taillens_probe.engine.model import SHAPES, Llama, RopeScaling, Shape
from taillens_probe.engine.settings import SetupError

PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclass(frozen=True)
class Model:
    name: str
    network: Llama
    device: torch.device
    precision: str
    tokenizer_file: Path | None = None
    stop_tokens: frozenset[int] = frozenset()


def load_model(name: str, device_name: str = "auto", precision: str = "auto") -> Model:
    device = _device(device_name)
    if precision == "auto":
        precision = "bfloat16" if device.type == "cuda" else "float32"
    if precision not in PRECISIONS:
        raise SetupError(f"There is no precision {precision!r}: use auto, {', '.join(PRECISIONS)}.")
    if name in SHAPES:
        network = _empty(SHAPES[name], device, precision)
        _randomise(network, device)
        return Model(f"random-{name}", network, device, precision)

    folder = _folder(name)
    try:
        config = json.loads((folder / "config.json").read_bytes())
        shape = _shape(config)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise SetupError(
            f"{name} has no config.json of a Llama that this engine can run ({error})."
        ) from None
    network = _empty(shape, device, precision)
    _load_weights(network, folder)
    stop = config.get("eos_token_id")
    stop_tokens = frozenset([stop] if isinstance(stop, int) else stop or [])
    tokenizer = folder / "tokenizer.json"
    return Model(name, network, device, precision, tokenizer if tokenizer.exists() else None, stop_tokens)


def _device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    usable = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    chosen = "cuda:0" if name == "cuda" else name
    if chosen not in usable:
        raise SetupError(f"torch finds no device {name!r} here: use auto, {', '.join(usable)}.")
    if chosen != "cpu":
        torch.cuda.set_device(chosen)  # the probe's events go to the current device
    return torch.device(chosen)


def _empty(shape: Shape, device: torch.device, precision: str) -> Llama:
    with torch.device("meta"):
        network = Llama(shape)
    try:
        return network.to(PRECISIONS[precision]).to_empty(device=device).requires_grad_(False)
    except RuntimeError:  # torch.OutOfMemoryError on a GPU
        raise SetupError(
            f"The weights do not fit on {device}: choose a smaller model or precision."
        ) from None


def _randomise(network: Llama, device: torch.device) -> None:
    generator = torch.Generator(device).manual_seed(0)
    for weight in network.parameters():
        if weight.dim() == 1:
            weight.fill_(1.0)
        else:
            weight.normal_(std=weight.shape[1] ** -0.5, generator=generator)


def _folder(name: str) -> Path:
    if Path(name).is_dir():
        return Path(name)
    choices = f"give a folder, a Hugging Face name such as owner/model, or one of {', '.join(SHAPES)}"
    if name.count("/") != 1 or name.startswith((".", "/")):
        raise SetupError(f"There is no model {name!r}: {choices}.")
    from huggingface_hub import snapshot_download

    try:
        return Path(
            snapshot_download(name, allow_patterns=["config.json", "tokenizer.json", "model*.safetensors"])
        )
    except Exception as error:  # the hub's own errors, and those of whichever HTTP client it uses
        raise SetupError(f"{name} could not be downloaded ({type(error).__name__}): {choices}.") from None


def _shape(config: dict[str, Any]) -> Shape:
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    supported = {
        "model_type": ("llama", "mistral"),
        "hidden_act": ("silu", None),
        "attention_bias": (False, None),
        "mlp_bias": (False, None),
        "quantization_config": (None,),
        "rope_type": ("default", "llama3"),
    }
    for key, values in supported.items():
        if (value := rope_type if key == "rope_type" else config.get(key)) not in values:
            raise ValueError(f"{key} is {value}")
    heads = config["num_attention_heads"]
    scaling = (
        RopeScaling(*(rope[field.name] for field in fields(RopeScaling))) if rope_type == "llama3" else None
    )
    return Shape(
        layers=config["num_hidden_layers"],
        hidden=config["hidden_size"],
        intermediate=config["intermediate_size"],
        heads=heads,
        kv_heads=config.get("num_key_value_heads") or heads,
        head_size=config.get("head_dim") or config["hidden_size"] // heads,
        vocab=config["vocab_size"],
        # Within its window, sliding attention is full attention.
        max_length=config.get("sliding_window") or config["max_position_embeddings"],
        rope_theta=rope.get("rope_theta") or config.get("rope_theta", 10_000.0),
        rope_scaling=scaling,
        norm_eps=config["rms_norm_eps"],
        tied=config.get("tie_word_embeddings", False),
    )


def _load_weights(network: Llama, folder: Path) -> None:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    missing = dict(network.named_parameters())
    for path in sorted(folder.glob("*.safetensors")):
        try:
            tensors = load_file(path)
        except (SafetensorError, OSError) as error:
            raise SetupError(f"{path} cannot be read ({error}): download it again.") from None
        for name, tensor in tensors.items():
            weight = missing.pop(name.removeprefix("model."), None)
            if weight is not None and weight.shape != tensor.shape:
                raise SetupError(f"{name} in {path} has not the shape that config.json gives it.")
            if weight is not None:
                weight.copy_(tensor)
    if missing:
        raise SetupError(f"{folder} has no safetensors file with {next(iter(missing))}: download it whole.")
