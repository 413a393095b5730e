"""Tries fuse_lm_head on a tiny random model of each causal LM architecture in Transformers.

python scripts/check_language_models.py [model_type ...]

Each has to give the stock model's loss and gradients, or be refused. It fails if one does neither.
"""

import argparse
import collections
import copy
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import torch_ext as te

VOCABULARY, MAX_PARAMETERS = 300, 30_000_000
LAYER_COUNTS = ["num_hidden_layers", "num_layers", "n_layer", "n_layers", "decoder_layers"]
# A setting whose name ends so is lowered to this. The first match counts.
CEILINGS = [
    (("vocab_size", "vocab_size_per_layer_input"), VOCABULARY),
    (("head_dim", "head_size", "d_head", "headdim", "kv_channels"), 16),
    (("heads", "n_head"), 4),
    (("hidden_size", "d_model", "n_embd", "n_embed", "emb_dim", "embed_dim", "lru_width"), 64),
    (("embedding_size", "embedding_dim", "word_embed_proj_dim"), 64),
    (("intermediate_size", "ffn_dim", "d_inner", "n_inner", "dff", "dim_ff", "_size_mlp"), 32),
    (("mamba_d_ssm", "out_dim", "hidden_size_global"), 64),
    (("byte_group_vocab", "ngram_vocab_size_base"), 500),
    (("lora_rank", "d_state", "state_size", "chunk_size", "rotary_dim"), 16),
    (("experts_per_tok", "experts_per_token", "moe_topk", "moe_k", "top_k", "top_k_experts"), 2),
    (("experts", "expert_num"), 4),
    (("n_group", "n_groups", "topk_group", "expert_group", "expand"), 1),
    (("position_embeddings", "n_positions", "max_seq_len"), 128),
]
# Options that change the loss, and would otherwise be off or 1.
SWITCHES = {
    "is_decoder": True,
    "output_router_logits": True,
    "final_logit_softcapping": 2.0,
    "logit_scale": 0.4,
    "logits_scaling": 3.0,
    "lm_head_multiplier": 0.4,
    "z_loss_coefficient": 0.01,
}

# What these models' default configurations lack, or what shrinking breaks. The key is the start of
# a model type, and its parts' configurations get the values too.
EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
REPAIRS: dict[str, dict[str, Any]] = {
    "cohere_compass": {
        "rope_parameters": {
            "full_attention": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [2, 3, 3],
            }
        }
    },
    "dbrx": {"rope_theta": 1e4, "clip_qkv": 8.0},
    "deepseek_v2": EXPERTS,
    "dots1": EXPERTS,
    "dots3_note": {"num_experts_per_tok": 2},
    "falcon_h1": {"mamba_d_head": 16},
    "gemma3n": {"num_kv_shared_layers": 0},
    "git": {"image_size": 32},
    "hunyuan_v1": {"head_dim": 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"qk_head_dim": 32},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "ministral": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 4},
    "qwen4_exp": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "reformer": {
        "axial_pos_embds_dim": (32, 32),
        "axial_pos_shape": (3, 4),
        # Its dropout draws new seeds, so no two runs would be alike.
        "hidden_dropout_prob": 0.0,
        "local_attention_probs_dropout_prob": 0.0,
    },
    "xmod": {"default_language": "en_XX"},
    "zamba": {"tie_word_embeddings": False, "attention_hidden_size": 128, "attention_head_dim": 32},
}


def shrink(config: Any, layers: int | None, switches: dict[str, Any], repairs: Any) -> None:
    settings = vars(config)
    for name, value in list(settings.items()):
        if isinstance(value, transformers.PreTrainedConfig):
            shrink(value, layers, switches, repairs)
        elif name in switches:
            settings[name] = switches[name]
        elif name.endswith("token_id") and isinstance(value, int) and value >= VOCABULARY:
            settings[name] = 1
        elif type(value) is int:
            ceilings = (ceiling for endings, ceiling in CEILINGS if name.endswith(endings))
            settings[name] = min(value, next(ceilings, value))
    if layers is not None:
        for count in [settings[name] for name in LAYER_COUNTS if settings.get(name)]:
            for name, value in settings.items():
                if isinstance(value, (list, tuple)) and len(value) == count:
                    settings[name] = value[:layers]
        settings.update({name: layers for name in LAYER_COUNTS if settings.get(name)})
    settings.update(repairs)


def candidates(model_type: str) -> Iterator[Any]:
    """Some models need all their layers, and some cannot run with a switch on."""
    repairs = next((each for start, each in REPAIRS.items() if model_type.startswith(start)), {})
    for switches in (SWITCHES, {"is_decoder": True}):
        for layers in (4, None):
            config = transformers.AutoConfig.for_model(model_type)
            shrink(config, layers, switches, repairs)
            yield config


def build(config: Any) -> nn.Module:
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if size > MAX_PARAMETERS:
        raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).train()
    with torch.no_grad():  # so that no bias is zero, and the logits are not all alike
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    return model


def step(model: nn.Module) -> tuple[Any, dict[str, Tensor]]:
    torch.manual_seed(1)
    ids = torch.randint(10, 256, (2, 12))  # some models read bytes
    inputs = {"input_ids": ids, "labels": ids.masked_fill(ids % 4 == 0, -100), "use_cache": False}
    if model.config.model_type == "git":  # its loss expects an image in front
        inputs["pixel_values"] = torch.randn(2, 3, 32, 32)
    output = model(**inputs)
    output.loss.backward()
    grads = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    model.zero_grad()
    return output, grads


def largest_gap(ours: dict[str, Tensor], own: dict[str, Tensor]) -> float:
    """Relative to each tensor's size, or to a thousandth of the largest tensor's."""
    floor = 1e-3 * max(each.norm() for each in own.values())
    gaps = [(ours[name] - each).norm() / each.norm().clamp(min=floor) for name, each in own.items()]
    return torch.stack(gaps).max().item()


def verdict(model_type: str) -> tuple[str, str]:
    problem: object = None
    try:
        for config in candidates(model_type):
            try:
                stock = build(config)
                fused = copy.deepcopy(stock)
                own, own_grads = step(stock)
                break
            except Exception as error:
                problem = problem or error
        else:
            return "not built", repr(problem)
    except Exception as error:  # it has no default configuration
        return "not built", repr(error)

    try:
        ours, grads = step(te.fuse_lm_head(fused))
    except Exception as error:
        is_refusal = isinstance(error, NotImplementedError) and type(stock).__name__ in str(error)
        return ("refused", str(error).split(": ", 1)[1]) if is_refusal else ("WRONG", repr(error))
    if ours.logits is not None or grads.keys() != own_grads.keys():
        return "WRONG", "it has logits, or gradients for other parameters"
    loss_gap, gap = abs(ours.loss.item() / own.loss.item() - 1), largest_gap(grads, own_grads)
    outcome = "equal" if loss_gap < 1e-5 and gap < 1e-3 else "WRONG"
    return outcome, f"loss within {loss_gap:.0e}, gradients within {gap:.0e}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model_types", nargs="*", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    counts: collections.Counter[str] = collections.Counter()
    for model_type in parser.parse_args().model_types:
        outcome, detail = verdict(model_type)
        counts[outcome] += 1
        print(f"{model_type:28} {outcome:10} {detail[:150]}", flush=True)
    print(f"Transformers {transformers.__version__}: {dict(counts)}")
    raise SystemExit(counts["WRONG"] > 0)


if __name__ == "__main__":
    main()
