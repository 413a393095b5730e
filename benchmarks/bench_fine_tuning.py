"""A whole fine-tuning step of a language model with `fuse_lm_head`, beside the stock model's.

The model has the shape of SmolLM2-135M or of Gemma 3 270M, and random weights. A step is forward,
backward and fused AdamW: in float32 on a CPU, and under bfloat16 autocast on a GPU. After a short
step to warm up, the two models take turns, and the time is the median of three steps, or of seven
on a GPU. Memory is the peak that a step adds to the weights and the optimizer's state.
"""

import copy
import functools
import statistics
import warnings
from typing import Any

import torch
from torch import Tensor, nn

import torch_ext as te
from benchmarks.memory import peak_bytes
from benchmarks.timing import print_header, print_row, seconds_per_call

SHAPES: dict[str, dict[str, Any]] = {
    "SmolLM2-135M": {
        "model_type": "llama",
        "vocab_size": 49_152,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
    },
    "Gemma 3 270M": {
        "model_type": "gemma3_text",
        "vocab_size": 262_144,
        "hidden_size": 640,
        "intermediate_size": 2048,
        "num_hidden_layers": 18,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
    },
}
LORA_TARGETS = {"LoRA": ["q_proj", "v_proj"], "LoRA, also on the head": ["q_proj", "lm_head"]}
CASES = [
    ("SmolLM2-135M", "all weights"),
    ("Gemma 3 270M", "all weights"),
    ("Gemma 3 270M", "LoRA"),
    ("Gemma 3 270M", "LoRA, also on the head"),
]
SEQUENCE_LENGTH = 256


@functools.lru_cache(1)
def random_model(shape: str, device: str) -> nn.Module:
    import transformers

    config = transformers.AutoConfig.for_model(**SHAPES[shape], tie_word_embeddings=True)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config).train()


def make_model(shape: str, trained: str, device: str) -> nn.Module:
    import peft

    model = copy.deepcopy(random_model(shape, device))
    if trained not in LORA_TARGETS:
        return model
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that an adapter on a tied layer is hard to merge
        return peft.get_peft_model(model, peft.LoraConfig(target_modules=LORA_TARGETS[trained]))


class Job:
    def __init__(self, model: nn.Module, ids: Tensor) -> None:
        self.model, self.ids, self.device = model, ids, ids.device.type
        trained = [each for each in model.parameters() if each.requires_grad]
        self.optimizer = torch.optim.AdamW(trained, 1e-5, fused=True)
        self.losses: list[float] = []
        self.seconds: list[float] = []
        self.step(ids[:1, :8])  # makes the optimizer's state

    def step(self, ids: Tensor) -> None:
        with torch.autocast(self.device, torch.bfloat16, enabled=self.device != "cpu"):
            loss = self.model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.losses.append(loss.item())

    def timed_step(self) -> None:
        self.seconds.append(seconds_per_call(lambda calls: self.step(self.ids), self.device))


def measure(shape: str, trained: str, sequences: int, device: str) -> None:
    ids = torch.randint(SHAPES[shape]["vocab_size"], (sequences, SEQUENCE_LENGTH), device=device)
    ours = Job(te.fuse_lm_head(make_model(shape, trained, device)), ids)
    stock = Job(make_model(shape, trained, device), ids)
    mib = [peak_bytes(job.timed_step, device) >> 20 for job in (ours, stock)]
    for job in (ours, stock) * (2 if device == "cpu" else 6):
        job.timed_step()
    seconds = [statistics.median(job.seconds) for job in (ours, stock)]
    gap = max(abs(a / b - 1) for a, b in zip(ours.losses, stock.losses, strict=True))
    print_row([shape, trained, *seconds, seconds[1] / seconds[0], *mib, gap])


def run(device: str, quick: bool) -> None:
    sequences = 4 if device == "cpu" else 32
    columns = ["s", "stock s", "speed-up", "MiB", "stock MiB", "largest relative gap in the losses"]
    print_header(
        f"A fine-tuning step on {sequences} sequences of {SEQUENCE_LENGTH} tokens.",
        ["shape", "trained", *columns],
    )
    for shape, trained in CASES[:1] if quick else CASES:
        measure(shape, trained, sequences, device)
