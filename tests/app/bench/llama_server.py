"""A real llama-server on loopback, with a few layers of random weights."""

import re
import subprocess
from contextlib import contextmanager

import gguf
import httpx
import numpy as np

from taillens.bench.discovery import WORDS
from tests.app.servers import wait_for

WIDTH, HEADS, HIDDEN = 512, 8, 1536


def write_model(path, layers=4):
    """Its vocabulary has bytes, and the pieces from which SentencePiece builds each filler word."""
    pieces = sorted({f"▁{word}"[:end] for word in WORDS for end in range(1, len(word) + 2)})
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    kinds = gguf.TokenType
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(4096)
    writer.add_embedding_length(WIDTH)
    writer.add_block_count(layers)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_head_count(HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_token_types(
        [kinds.UNKNOWN, kinds.CONTROL, kinds.CONTROL, *[kinds.BYTE] * 256, *[kinds.NORMAL] * len(pieces)]
    )
    rng = np.random.default_rng(0)
    shapes = {"token_embd": (len(tokens), WIDTH), "output": (len(tokens), WIDTH), "output_norm": (WIDTH,)}
    block = dict.fromkeys(["attn_q", "attn_k", "attn_v", "attn_output"], (WIDTH, WIDTH))
    block |= {"ffn_gate": (HIDDEN, WIDTH), "ffn_up": (HIDDEN, WIDTH), "ffn_down": (WIDTH, HIDDEN)}
    block |= dict.fromkeys(["attn_norm", "ffn_norm"], (WIDTH,))
    shapes |= {f"blk.{layer}.{name}": shape for layer in range(layers) for name, shape in block.items()}
    for name, shape in shapes.items():
        weights = rng.normal(0, 0.02, shape).astype(np.float32) if shape[1:] else np.ones(shape, np.float32)
        if name == "output":
            weights[: -len(pieces)] = 0  # so that it never answers with half a character
        writer.add_tensor(f"{name}.weight", weights)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@contextmanager
def serving(program, model, log, *flags):
    """Yields its address."""
    command = [program, "-m", model, "--host", "127.0.0.1", "--port", "0", "--threads", "1", "--offline"]
    with (
        log.open("w") as output,
        subprocess.Popen([*command, "--metrics", *flags], stdout=output, stderr=output) as process,
    ):
        try:
            found = wait_for(
                lambda: re.search(r"http://127\.0\.0\.1:[1-9]\d*", log.read_text()) or process.poll()
            )
            assert process.poll() is None, log.read_text()
            wait_for(lambda: httpx.get(f"{found[0]}/health", trust_env=False).is_success)
            yield found[0]
        finally:
            process.kill()
