"""Tiny checkpoints that take images, pictures for them, and transformers' answers."""

import base64
import io
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import torch
import transformers
from PIL import Image

from families import HYBRID, KINDS, SHARED_AND_ROUTED, WIDTHS, edit_tensors
from radixlm_srt.models.bridge.sights import SIGHTS
from tiny import BOS, EOS, VOCAB, _randomise, byte_level_tokenizer, write_tokenizer

TAGS = ["<image>", "<begin>", "<finish>", "<fake_token_around_image>", "<global-img>"]
IMAGE, BEGIN, FINISH = range(300, 303)  # They follow the tokenizer's own.
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: "
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ 'PLACEHOLDER' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "<|end|>\n{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
TEXT = {
    **WIDTHS,
    "vocab_size": VOCAB,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 2048,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": VOCAB - 1,
}
TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
SQUARES = {**TOWER, "num_attention_heads": 2, "image_size": 16, "patch_size": 2}
TILES = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
SMOL = {"text_config": TEXT, "vision_config": SQUARES, "scale_factor": 4, "pad_token_id": 2}
GEMMA4 = {
    "vision_config": {
        **TOWER,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "patch_size": 2,
        "position_embedding_size": 256,
    },
    "boi_token_id": BEGIN,
    "eoi_token_id": FINISH,
}
GEMMA4_PROCESSOR = {"patch_size": 2, "max_soft_tokens": 70}
AXES = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2}
QWEN = {"vision_config": {**QWEN_TOWER, "patch_size": 2, "out_hidden_size": 64}}
QWEN_PROCESSOR = {"patch_size": 2, "size": {"shortest_edge": 64, "longest_edge": 400}}
BOTH_WAYS = {"use_bidirectional_attention": "vision"}

# By a name for tests: the `model_type`, its settings, and those of its image processor.
SEEING = {
    "idefics3": ("idefics3", SMOL, TILES),
    "smolvlm": ("smolvlm", SMOL, TILES),
    "gemma3": (
        "gemma3",
        {
            "text_config": TEXT | KINDS["gemma3"][1],
            "vision_config": {**SQUARES, "vision_use_head": False},
            "mm_tokens_per_image": 16,
            "boi_token_index": BEGIN,
            "eoi_token_index": FINISH,
        },
        {"size": {"height": 16, "width": 16}},
    ),
    "gemma4": (
        "gemma4",
        {**GEMMA4, "text_config": TEXT | KINDS["gemma4"][1] | BOTH_WAYS},
        GEMMA4_PROCESSOR,
    ),
    "gemma4_small": (
        "gemma4",
        {**GEMMA4, "text_config": TEXT | KINDS["gemma4_small"][1]},
        GEMMA4_PROCESSOR,
    ),
    "qwen3_5": (
        "qwen3_5",
        {**QWEN, "text_config": TEXT | HYBRID | {"rope_parameters": AXES}},
        QWEN_PROCESSOR,
    ),
    "qwen3_5_moe": (
        "qwen3_5_moe",
        {**QWEN, "text_config": TEXT | HYBRID | SHARED_AND_ROUTED | {"rope_parameters": AXES}},
        QWEN_PROCESSOR,
    ),
}


def make_seeing(folder, kind):
    family, settings, _ = SEEING[kind]
    name = "image_token_index" if family == "gemma3" else "image_token_id"
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **settings, **{name: IMAGE})
    model = transformers.AutoModelForImageTextToText.from_config(config)
    _randomise(model)
    model.save_pretrained(folder)

    def milder(name, tensor):
        if family == "gemma4" and name.endswith("k_norm.weight"):
            tensor = tensor * len(tensor) ** -0.5
        return {name: tensor}

    edit_tensors(folder, milder)
    image_processor(kind).save_pretrained(folder)
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens([f"<unused{n}>" for n in range(IMAGE - tokenizer.get_vocab_size())])
    tokenizer.add_special_tokens(TAGS)
    placeholder = "<begin>" if family == "gemma3" else "<image>"
    return write_tokenizer(folder, tokenizer, TEMPLATE.replace("PLACEHOLDER", placeholder))


def image_processor(kind):
    family, _, settings = SEEING[kind]
    return SIGHTS[family].processor_type()(**settings)


def picture(seed, width=24, height=16):
    values = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return Image.fromarray(values)


def file_of(image, form="PNG", **options):
    file = io.BytesIO()
    image.save(file, form, **options)
    return file.getvalue()


def data_url(file):
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


class ImageHost(BaseHTTPRequestHandler):
    """Serves /SEED.png, and redirects /to/URL. The other paths misbehave."""

    def do_GET(self):
        self.server.asked.append(self.path)
        if self.path.startswith("/to/") or self.path == "/loop":
            self._answer(302, Location=self.path.removeprefix("/to/"))
        elif self.path == "/huge":
            self._answer(200, **{"Content-Length": 2**30})
        elif self.path == "/trickle":
            self._answer(200)
            with suppress(OSError):
                for _ in range(100):
                    self.wfile.write(b"x")
                    time.sleep(0.05)
        elif self.path.endswith(".png"):
            self._answer(200)
            self.wfile.write(file_of(picture(int(self.path[1:-4]))))
        else:
            self._answer(404)

    def _answer(self, status, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *arguments):
        pass


@contextmanager
def hosting_images():
    """A mock on loopback. It has its `name` with its port, and the paths that it was `asked`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), ImageHost) as server:
        server.name = f"127.0.0.1:{server.server_port}"
        server.asked = []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def seeing_reference(folder):
    auto = transformers.AutoModelForImageTextToText
    model = auto.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()
    model.set_experts_implementation("eager")
    return model


@torch.inference_mode()
def seeing_logits(model, kind, ids, pictures):
    inputs = dict(image_processor(kind)([pictures], return_tensors="pt"))
    for unused in ("num_crops", "num_soft_tokens_per_image", "rows", "cols"):
        inputs.pop(unused, None)
    batch = torch.tensor([ids])
    if kind == "gemma3":
        inputs["token_type_ids"] = (batch == IMAGE).int()
    elif kind.startswith(("gemma4", "qwen")):
        inputs["mm_token_type_ids"] = (batch == IMAGE).int()
    return model(input_ids=batch, use_cache=False, **inputs).logits[0]
