"""A fused language model against its stock twin, in one process."""

import copy
import inspect
import itertools
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing import assert_close

import torch_ext as te
from tests.language_models import (
    ARCHITECTURES,
    FEATURES,
    VOCABULARY,
    assert_same_step,
    batch,
    gradients,
    refused,
    step,
    tiny,
    transformers,
    twins,
    with_lora,
)
from tests.test_package import python
from torch_ext._lm_head import loss


@pytest.mark.parametrize("architecture", [*ARCHITECTURES, "bert", "bart"])
def test_architectures(architecture, device):
    options = {
        "bert": {"is_decoder": True},
        "bart": {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 8},
    }
    stock = tiny(architecture, **options.get(architecture, {})).to(device)
    assert_same_step(*twins(stock), {name: each.to(device) for name, each in batch().items()})


CALLS = {
    "num_items_in_batch": {"num_items_in_batch": torch.tensor(40)},
    "shift_labels": {"shift_labels": batch(1)["labels"]},
    "ignore_index": {"ignore_index": 5, "labels": batch()["input_ids"] % 8},
    "logits_to_keep": {"logits_to_keep": 3, "labels": batch()["labels"][:, -3:]},
    "padding": {"attention_mask": torch.ones(3, 7).triu().long()},
    "no_counted_label": {"labels": torch.full((3, 7), -100), "num_items_in_batch": 9},
}


@pytest.mark.parametrize("architecture", ["gemma2", "mixtral"])
@pytest.mark.parametrize("name", CALLS)
def test_arguments(architecture, name):
    assert_same_step(*twins(tiny(architecture)), batch() | CALLS[name])


def test_positional_labels_and_tuples():
    fused, stock = twins(tiny())
    ids, labels = batch().values()
    place = list(inspect.signature(stock.forward).parameters).index("labels")
    arguments = [ids, *[None] * (place - 1), labels]
    ours, own = (model(*arguments, return_dict=False) for model in (fused, stock))
    assert_close(ours[0], own[0])
    assert ours[1] is None
    assert len(ours) == len(own)


def test_a_loss_function_of_ones_own():
    def smoothed(logits, labels, vocab_size, **kwargs):
        rows, target = logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
        return F.cross_entropy(rows, target, label_smoothing=0.1)

    models = twins(tiny("gemma2"))
    for model in models:
        model.loss_function = smoothed
    assert_same_step(*models)


@pytest.mark.parametrize("reentrant", [False, True])
def test_accumulation_with_gradient_checkpointing(reentrant):
    models = twins(tiny("qwen3", attention_dropout=0.2))
    for model in models:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for seed in range(3):
        assert_same_step(*models, batch(seed))


@pytest.mark.parametrize("make", [lambda: tiny("gemma2"), lambda: with_lora(tiny("phi"))])
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_is_as_exact_as_the_stock_model(make, autocast):
    exact = make()
    errors = []
    for model in twins(copy.deepcopy(exact).to(torch.float32 if autocast else torch.bfloat16)):
        with torch.autocast("cpu", enabled=autocast):
            value = model(**batch()).loss
        value.backward()
        assert value.dtype == torch.float32
        errors.append(torch.cat([each.flatten() for each in gradients(model) if each is not None]))
    step(exact, batch())
    expected = torch.cat([each.flatten() for each in gradients(exact) if each is not None])
    ours, own = ((each - expected).norm() for each in errors)
    assert ours < 1.3 * own


def test_a_layer_that_leaves_autocast_keeps_its_precision():
    class InFloat32(nn.Linear):
        def forward(self, input):
            with torch.autocast("cpu", enabled=False):
                return super().forward(input.float())

    stock = tiny()
    stock.lm_head = InFloat32(FEATURES, VOCABULARY)
    fused, _ = twins(stock)
    with torch.autocast("cpu"):
        for model in (fused, stock):
            step(model, batch())
    assert_close(fused.lm_head.bias.grad, stock.lm_head.bias.grad, rtol=1e-4, atol=1e-8)


@pytest.mark.parametrize("adapted", [False, True])
def test_no_tensor_of_the_size_of_the_logits_or_the_weight(adapted, monkeypatch):
    monkeypatch.setattr(loss, "BLOCK_LOGITS", 256)
    stock = with_lora(tiny()) if adapted else tiny().requires_grad_(False)
    stock.get_decoder().norm.requires_grad_()

    def largest_allocation(model):
        with torch.profiler.profile(profile_memory=True) as profile:
            model(**batch(sequences=4)).loss.backward()
        return max(
            event.self_cpu_memory_usage for event in profile.events() if "aten" in event.name
        )

    ours, own = map(largest_allocation, twins(stock))
    assert ours < 4 * VOCABULARY * FEATURES < 4 * VOCABULARY * 4 * 7 <= own


# Everything else is as before


def test_evaluation_generation_and_calls_without_labels():
    fused, stock = twins(tiny("cohere"))
    ids = batch()["input_ids"]
    assert torch.equal(fused(ids).logits, stock(ids).logits)
    ours, own = (model.eval()(**batch()) for model in (fused, stock))
    assert_close([ours.loss, ours.logits], [own.loss, own.logits], rtol=0, atol=0)
    assert torch.equal(*(model.generate(ids, max_new_tokens=3) for model in (fused, stock)))


def test_save_pretrained_writes_the_same_files(tmp_path):
    for name, model in zip("ab", twins(tiny("qwen3")), strict=True):
        model.save_pretrained(tmp_path / name)
    ours, own = ({f.name: f.read_bytes() for f in (tmp_path / name).iterdir()} for name in "ab")
    assert ours == own


def with_accelerates_hook(model):
    hooks = pytest.importorskip("accelerate.hooks")
    return hooks.add_hook_to_module(model, hooks.AlignDevicesHook("cpu", io_same_device=True))


def pickled(model):
    return pickle.loads(pickle.dumps(model))


@pytest.mark.parametrize(
    ("wrap", "duplicate"),
    [
        *itertools.product([lambda model: model, with_lora], [copy.deepcopy, pickled]),
        (with_accelerates_hook, copy.deepcopy),  # no model with that hook can be pickled
    ],
)
def test_copies_are_fused_and_independent(wrap, duplicate):
    fused, stock = twins(wrap(tiny()))
    assert_same_step(duplicate(fused), stock)
    assert all(each is None for each in gradients(fused))
    assert inspect.signature(fused.forward) == inspect.signature(stock.forward)


def test_a_replica_of_data_parallel_uses_its_own_layers():
    fused, stock = te.fuse_lm_head(tiny()), tiny(initializer_range=0.1)
    replica = fused._replicate_for_data_parallel()
    replica._modules.update(copy.deepcopy(stock).named_children())
    assert_same_step(replica, stock)


def test_fusing_twice_and_resizing_afterwards():
    models = twins(tiny())
    assert te.fuse_lm_head(models[0]) is models[0]
    for model in models:
        torch.manual_seed(0)
        model.resize_token_embeddings(VOCABULARY + 9, mean_resizing=False)
    assert_same_step(*models)


def test_the_trial_leaves_no_trace():
    model = tiny("gpt2").eval()
    model.transformer.ln_f = nn.Sequential(nn.InstanceNorm1d(8, track_running_stats=True))
    model.transformer.drop.train()

    def state():
        modes = [module.training for module in model.modules()]
        return copy.deepcopy([modes, model.state_dict(), gradients(model), torch.get_rng_state()])

    before, calls = state(), []
    model.transformer.register_forward_hook(lambda *arguments: calls.append(1))
    te.fuse_lm_head(model)
    assert len(calls) == 2
    assert_close(state(), before, rtol=0, atol=0)


def test_the_trial_does_not_change_big_birds_attention():
    model = te.fuse_lm_head(tiny("big_bird", is_decoder=True))
    assert model.bert.attention_type == "block_sparse"
    assert "BlockSparse" in type(model.bert.encoder.layer[0].attention.self).__name__


@pytest.mark.parametrize("was_evaluated", [False, True])
def test_the_trial_keeps_track_of_rwkvs_rescaling(was_evaluated):
    stock = tiny("rwkv", num_hidden_layers=2, rescale_every=1).eval()
    for parameter in stock.parameters():
        nn.init.normal_(parameter, std=0.3)
    if was_evaluated:
        stock(**batch())
    assert_same_step(*[model.train() for model in twins(stock)])


@pytest.mark.parametrize("make", [lambda: tiny("gemma2"), lambda: with_lora(tiny("phi"))])
def test_compiles_into_one_graph(make):
    torch.compiler.reset()
    fused, stock = twins(make())
    compiled = torch.compile(fused, backend="aot_eager", fullgraph=True)
    assert_same_step(compiled, stock)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_step(compiled, stock, batch(1))


def test_compiles_around_graph_breaks():
    torch.compiler.reset()
    fused, stock = twins(tiny("granite"))
    for layer in (fused.model.norm, fused.lm_head):
        layer.register_forward_hook(torch.compiler.disable(lambda *arguments: None))
    assert_same_step(torch.compile(fused, backend="eager", dynamic=True), stock)


def test_the_import_needs_no_framework():
    code = "import sys, torch_ext; print({'transformers', 'peft', 'accelerate'} & set(sys.modules))"
    assert python("-c", code).stdout.strip() == "set()"


# Adapters

LORA = {
    "plain": {},
    "dropout": {"lora_dropout": 0.4},
    "biases": {"lora_bias": True, "bias": "all", "use_rslora": True},
    "not_on_the_head": {"target_modules": ["q_proj"]},
    "modules_to_save": {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
    "trainable_tokens": {"target_modules": ["q_proj"], "trainable_token_indices": [5, 12]},
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("architecture", ["phi", "gemma2"])
@pytest.mark.parametrize("name", LORA)
def test_lora(architecture, name):
    assert_same_step(*twins(with_lora(tiny(architecture), **LORA[name])))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_adapters_that_come_and_go_after_fusing():
    models = [with_lora(model) for model in twins(tiny("granite"))]
    for model in models:
        model.add_adapter("second", copy.deepcopy(model.peft_config["default"]))
    models[0].load_state_dict(models[1].state_dict())
    for change in [
        lambda model: model.base_model.set_adapter(["default", "second"]),
        lambda model: model.merge_adapter(),
        lambda model: model.unmerge_adapter(),
        lambda model: model.disable_adapter_layers(),
    ]:
        for model in models:
            change(model)
            model.get_decoder().norm.requires_grad_()
        assert_same_step(*models)
    assert_same_step(*[model.merge_and_unload() for model in models])


def test_prompt_tuning():
    peft = pytest.importorskip("peft")
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    assert_same_step(*twins(peft.get_peft_model(tiny(), config)))


def test_dora_is_refused_on_the_head_alone():
    assert_same_step(*twins(with_lora(tiny(), use_dora=True, target_modules=["q_proj"])))
    with refused("needs `T`"):
        te.fuse_lm_head(with_lora(tiny(), use_dora=True))


# Refusals


class Dequantise(torch.autograd.Function):
    @staticmethod
    def forward(context, input, weight):
        return F.linear(input, weight)


class Quantised(nn.Linear):
    def forward(self, input):
        return Dequantise.apply(input, self.weight)


class ByMatmul(nn.Linear):
    def forward(self, input):
        return input @ self.weight.T


class Packed(torch.Tensor):
    pass


def hooked(hook):
    return lambda model: model.lm_head.register_forward_hook(lambda _, input, output: hook(output))


def replaced(layer):
    return lambda model: model.set_output_embeddings(layer(FEATURES, VOCABULARY))


def packed(model):
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach().as_subclass(Packed))


def with_loss(function):
    return lambda model: setattr(model, "loss_function", function)


CHANGES = {
    "needs `clamp`": hooked(lambda logits: logits.clamp(max=1)),
    "calls `softmax`": hooked(lambda logits: torch.softmax(logits, -1)),
    "calls `cat`": hooked(lambda logits: torch.cat([logits], -1)),
    "writes to": hooked(lambda logits: logits.__imul__(2)),
    "varies by row": hooked(lambda logits: logits * torch.ones(logits.size(1), 1)),
    "backward hook": lambda model: model.lm_head.register_full_backward_hook(lambda *_: None),
    "checkpointed": lambda model: model.set_output_embeddings(checkpoint_wrapper(model.lm_head)),
    "quantised": replaced(Quantised),
    "ByMatmul does not come from F.linear": replaced(ByMatmul),
    "multiplies a Packed": packed,
    "not a cross-entropy": with_loss(lambda labels, **_: labels.float().mean()),
}


@pytest.mark.parametrize("reason", CHANGES)
def test_refusals_come_when_fusing_or_in_the_next_step(reason):
    fused, stock = twins(tiny())
    assert_same_step(fused, stock)
    for model in (fused, stock):
        CHANGES[reason](model)
    with refused(reason):
        fused(**batch())
    with refused(reason):
        te.fuse_lm_head(stock)
    assert type(stock) is transformers.LlamaForCausalLM
    assert stock(**batch()).logits is not None
    assert fused.eval()(**batch()).logits is not None


def test_the_trial_finds_code_that_treats_the_stand_in_differently():
    model = tiny()
    hooked(lambda logits: logits * 1.02 if torch.is_tensor(logits) else logits)(model)
    with refused("trial's logits is off"):
        te.fuse_lm_head(model)

    model = tiny()
    own = model.loss_function
    model.loss_function = lambda logits, **rest: own(logits, **rest) + torch.is_tensor(logits)
    with refused("trial's loss is off"):
        te.fuse_lm_head(model)


def test_a_model_that_cannot_run_yet_is_checked_in_its_first_step(monkeypatch):
    with torch.device("meta"):
        model = te.fuse_lm_head(tiny("granite"))
    model.to_empty(device="cpu").init_weights()
    with monkeypatch.context() as patch:
        patch.setattr("torch_ext._lm_head.logits._scaled", lambda tensor, scale: tensor)
        with refused("sample of logits is off", "GraniteForCausalLM"):
            model(**batch())
    assert model(**batch()).loss.isfinite()


def test_a_freed_weight_is_not_read():
    model = te.fuse_lm_head(tiny())
    hooked(lambda logits: (model.lm_head.weight.untyped_storage().resize_(0), logits)[1])(model)
    with refused("frees its weight"):
        model(**batch())


def test_other_objects():
    for other in (nn.Linear(2, 2), "gpt2", nn.ModuleList([tiny(), tiny()])):
        with pytest.raises(TypeError, match=f"one Transformers causal LM.*{type(other).__name__}"):
            te.fuse_lm_head(other)
    with refused("gives nothing", "LlamaModel"):
        te.fuse_lm_head(tiny().model)


@pytest.mark.parametrize("wrap", [lambda model: model, with_lora])
@pytest.mark.parametrize("label", [-1, VOCABULARY])
def test_bad_labels(wrap, label):
    model = te.fuse_lm_head(wrap(tiny()))
    with pytest.raises((IndexError, RuntimeError), match=r"range|bounds|class"):
        model(**batch() | {"labels": torch.full((3, 7), label)})


def test_a_wrapper_that_reads_the_logits_is_refused():
    peft = pytest.importorskip("peft")
    tokens = {"cpt_token_ids": [3, 4], "cpt_mask": [1, 1], "cpt_tokens_type_mask": [1, 2]}
    model = peft.get_peft_model(tiny(), peft.CPTConfig(task_type="CAUSAL_LM", **tokens))
    with pytest.raises(NotImplementedError, match="needs its logits as a tensor"):
        te.fuse_lm_head(model)
    assert model(**batch()).logits is not None


def test_it_stays_fused_when_accelerate_takes_its_wrapper_off():
    utils = pytest.importorskip("accelerate.utils")
    model, arguments = tiny(), batch()
    expected = model(**arguments).loss
    model._original_forward = model.forward  # as prepare does under mixed precision
    model.forward = utils.convert_outputs_to_fp32(model.forward)
    model = utils.extract_model_from_parallel(te.fuse_lm_head(model), keep_fp32_wrapper=False)
    output = model(**arguments)
    assert output.logits is None
    assert_close(output.loss, expected)
