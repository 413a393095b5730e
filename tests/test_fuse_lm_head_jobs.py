"""A fused language model under the Trainer, DDP and FSDP2."""

import os

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import torch_ext as te
from tests.language_models import batch, gradients, tiny, transformers, twins, with_lora
from tests.ranks import run_ranks

PRETRAINED = os.environ.get("TORCH_EXT_PRETRAINED")


def train(model, rows, folder, compute_loss_func=None, **options):
    """Returns each step's loss and gradient norm, the evaluation's loss, and the steps' logits."""
    pytest.importorskip("accelerate")
    defaults = {"max_steps": 3, "per_device_train_batch_size": 2, "learning_rate": 1e-2}
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        **defaults | options,
    )
    trainer = transformers.Trainer(
        model, arguments, train_dataset=rows, compute_loss_func=compute_loss_func
    )
    had_logits = set()
    with model.register_forward_hook(lambda _, __, output: had_logits.add("logits" in output)):
        trainer.train()
    history = [[log["loss"], log["grad_norm"]] for log in trainer.state.log_history[:-1]]
    return history, trainer.evaluate(rows[:4])["eval_loss"], had_logits


def own_loss(output, labels, num_items_in_batch):
    return F.cross_entropy(output.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


TRAINERS = {
    "accumulation": {"gradient_accumulation_steps": 2, "gradient_checkpointing": True},
    "autocast": {"bf16": True},
    "lora": {},
    # These take the labels away, and need the logits.
    "label_smoothing": {"label_smoothing_factor": 0.1},
    "compute_loss_func": {"compute_loss_func": own_loss},
}


@pytest.mark.parametrize("name", TRAINERS)
def test_trainer(name, tmp_path):
    ids, labels = batch(sequences=12).values()
    rows = [{"input_ids": row, "labels": each} for row, each in zip(ids, labels, strict=True)]
    models = twins(with_lora(tiny(), lora_dropout=0.1) if name == "lora" else tiny("gemma2"))
    ours, own = (train(model, rows, tmp_path, **TRAINERS[name]) for model in models)
    assert_close(ours[:2], own[:2], rtol=2e-2 if name == "autocast" else 1e-4, atol=0)
    assert ours[2] == {name in ("label_smoothing", "compute_loss_func")}


@pytest.mark.skipif(not PRETRAINED, reason="set TORCH_EXT_PRETRAINED to a model's name or folder")
def test_a_pretrained_model_follows_its_stock_run(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED)
    ids = torch.tensor(tokenizer(transformers.TrainingArguments.__doc__[:9000]).input_ids)
    rows = [{"input_ids": row, "labels": row} for row in ids.unfold(0, 32, 32)]
    stock = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.float32)
    options = {"max_steps": 20, "learning_rate": 5e-5}
    ours, own = (train(model, rows, tmp_path, **options) for model in twins(stock))
    print("largest gaps:", (torch.tensor(ours[0]) / torch.tensor(own[0]) - 1).abs().amax(0))
    assert_close(ours[:2], own[:2], rtol=1e-3, atol=0)
    assert ours[2] == {False}


def sharded(model, units=lambda model: [], **options):
    mesh = init_device_mesh("cpu", (2,))
    for unit in [*model.get_decoder().layers, *units(model), model]:
        fully_shard(unit, mesh=mesh, **options)
    return model


def head_alone(model):
    return [model.lm_head]


IN_BFLOAT16 = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
JOBS = {
    "ddp": (lambda: tiny("qwen3"), DistributedDataParallel),
    "ddp, lora": (lambda: with_lora(tiny()), DistributedDataParallel),
    "fsdp, tied": (lambda: tiny("qwen3"), sharded),
    "head alone": (lambda: tiny("phi"), lambda model: sharded(model, head_alone)),
    "head alone, lora": (lambda: with_lora(tiny()), lambda model: sharded(model, head_alone)),
    "head alone, bfloat16": (tiny, lambda model: sharded(model, head_alone, mp_policy=IN_BFLOAT16)),
    "head with the norm": (tiny, lambda each: sharded(each, lambda m: [[m.model.norm, m.lm_head]])),
    "head with the embedding": (
        lambda: tiny("gemma2"),
        lambda model: sharded(model, lambda m: [[m.model.embed_tokens, m.lm_head]]),
    ),
    "the adapter's layers alone": (
        lambda: with_lora(tiny()),
        lambda model: sharded(model, lambda m: [m.lm_head.base_layer, m.lm_head.lora_B.default]),
    ),
}


def two_updates(model, rank):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    results = []
    for update in range(2):
        optimizer.zero_grad()
        for part in range(2):
            output = model(**batch(100 * rank + 10 * update + part, tokens=5 + rank))
            output.loss.backward()
            results.append(output.loss.detach())
        results += [each for each in gradients(model) if each is not None]
        optimizer.step()
    return [getattr(each, "to_local", each.clone)() for each in results], output.logits is None


def run_jobs(rank, size):
    for name, (make, distribute) in JOBS.items():
        expected, _ = two_updates(distribute(make()), rank)
        # On one rank alone, fusing would hang or fail if it communicated.
        early = te.fuse_lm_head(make())
        late = distribute(make())
        late = te.fuse_lm_head(late) if rank == 0 else late
        for model, is_fused in [(distribute(early), True), (late, rank == 0)]:
            actual, has_no_logits = two_updates(model, rank)
            assert has_no_logits == is_fused, name
            for ours, own in zip(actual, expected, strict=True):
                tolerance = 5e-2 if "bfloat16" in name else 1e-4
                assert (ours - own).norm() <= tolerance * own.norm() + 1e-7, name


def test_ddp_and_fsdp():
    run_ranks(2, run_jobs)
