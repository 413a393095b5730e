"""Tiny random language models, and the comparison of a fused one with its stock twin."""

import copy

import pytest
import torch
from torch.testing import assert_close

import torch_ext as te

transformers = pytest.importorskip("transformers")

VOCABULARY, FEATURES = 301, 16
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": FEATURES,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32,
    "initializer_range": 0.3,  # logits far enough from zero for a wrong scale to show
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
# What sets each architecture's loss apart is turned on.
ARCHITECTURES = {
    "llama": {},
    "qwen3": {"head_dim": 8, "tie_word_embeddings": True},
    "gemma2": {"head_dim": 8, "final_logit_softcapping": 1.5},
    "cohere": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 3.0},
    "phi": {},
    "gpt2": {},
    "mixtral": {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5},
}


def tiny(architecture="llama", **options):
    torch.manual_seed(0)
    options = SIZES | ARCHITECTURES.get(architecture, {}) | options
    config = transformers.AutoConfig.for_model(architecture, **options)
    model = transformers.AutoModelForCausalLM.from_config(config).train()
    if (bias := model.get_output_embeddings().bias) is not None:
        torch.nn.init.normal_(bias)
    return model


def with_lora(model, **options):
    peft = pytest.importorskip("peft")
    defaults = {"r": 3, "target_modules": ["q_proj", "lm_head"], "init_lora_weights": False}
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **defaults | options))


def twins(stock):
    return te.fuse_lm_head(copy.deepcopy(stock)), stock


def batch(seed=0, sequences=3, tokens=7):
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(3, VOCABULARY, (sequences, tokens), generator=generator)
    ignored = torch.rand(ids.shape, generator=generator) < 0.3
    return {"input_ids": ids, "labels": ids.masked_fill(ignored, -100)}


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def step(model, inputs):
    """The output, and all that a step yields: the loss, the gradients and the random state."""
    torch.manual_seed(1)
    output = model(**inputs)
    output.loss.backward()
    return output, [output.loss, gradients(model), torch.get_rng_state()]


def assert_same_step(fused, stock, inputs=None, rtol=1e-4, atol=1e-5):
    inputs = inputs or batch()
    (output, ours), (_, own) = step(fused, inputs), step(stock, inputs)
    assert output.logits is None
    assert_close(ours, own, rtol=rtol, atol=atol)


def refused(reason, name="LlamaForCausalLM"):
    return pytest.raises(NotImplementedError, match=f"fuse_lm_head.*{name}: .*{reason}")
