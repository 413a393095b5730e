"""ShardedHeadStrategy, with the real Lightning."""

import os
import subprocess
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close
from torch.utils.data import DataLoader

import torch_ext as te
from tests.jobs import (
    CLASSES,
    FEATURES,
    MAX_NORM,
    Batches,
    adamw,
    batch,
    make_models,
    one_process_model,
    refused,
    sampling_model,
)
from tests.ranks import run_job

CLOSE = {"rtol": 1e-5, "atol": 1e-5}


def make_module(model, late_head=None):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def configure_model(self):
            if late_head is not None:
                late_head(self)

        def training_step(self, rows):
            return self.model(*rows)

        def validation_step(self, rows):
            self.log("loss", self.model(*rows), sync_dist=True)

        def predict_step(self, rows):
            return self.model.head.topk(self.model.backbone(rows[0]), 1)[1]

        def train_dataloader(self):
            return Batches(self.trainer.global_step * 2, 4).loader()

        def val_dataloader(self):
            return Batches(100, 1).loader()

        def configure_optimizers(self):
            optimizer = adamw(self)
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    return Module()


def make_trainer(size, folder, **options):
    import lightning

    from torch_ext.lightning import ShardedHeadStrategy

    options = {"strategy": ShardedHeadStrategy() if size > 1 else "auto", **options}
    return lightning.Trainer(
        accelerator="cpu",
        devices=size,
        default_root_dir=folder,
        gradient_clip_val=MAX_NORM,
        accumulate_grad_batches=2,
        use_distributed_sampler=False,
        reload_dataloaders_every_n_epochs=1,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )


def fit_with_an_average(size, folder, model, epochs, checkpoint=None):
    from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint

    callbacks = [EMAWeightAveraging(decay=0.5), ModelCheckpoint(folder, f"after-{epochs}")]
    trainer = make_trainer(size, folder, max_epochs=epochs, callbacks=callbacks)
    trainer.fit(module := make_module(model), ckpt_path=checkpoint)
    return trainer, module


def stop(rank, size, folder):
    model, early = make_models()[0], sampling_model()
    if rank > 0:
        model.head.reset_parameters()  # as under DDP, rank 0's values count
    fit_with_an_average(size, folder, model, 2)
    assert len(model.head.weight) == [6, 5][rank]
    sample_sparsely(early, size, folder, 1)


def resume(rank, size, folder):
    model, _ = make_models()
    trainer, module = fit_with_an_average(size, folder, model, 4, folder / "after-2.ckpt")
    alone = one_process_model()
    alone.backbone, alone.head = model.backbone, model.head.to_linear()
    (scores,) = trainer.validate(module, verbose=False)
    assert scores["loss"] == pytest.approx(alone(*batch(100)).item(), 1e-5)

    guesses = trainer.predict(module, DataLoader([*map(batch, range(1 + rank))], batch_size=None))
    assert_close(guesses[-1][:, 0], alone.head(alone.backbone(batch(rank)[0])).argmax(1))
    assert len(model.head.weight) == [4, 4, 3][rank]
    sample_sparsely(sampling_model(), size, folder, 2, folder / "sampled-1.ckpt")


def sample_sparsely(model, size, folder, epochs, checkpoint=None):
    """Returns the counts, which depend only on the targets."""
    from lightning.pytorch.callbacks import ModelCheckpoint

    module = make_module(model)
    module.configure_optimizers = lambda: te.optim.SGD(module.parameters(), 0.1, momentum=0.9)
    callbacks = [ModelCheckpoint(folder, f"sampled-{epochs}")]
    trainer = make_trainer(size, folder, max_epochs=epochs, callbacks=callbacks)
    trainer.fit(module, ckpt_path=checkpoint)
    return model.head.class_counts


def compare_with_one_process(rank, size, folder):
    fit_with_an_average(1, folder / "alone", one_process_model(), 4)
    assert not dist.is_initialized()
    ours, expected = (torch.load(each / "after-4.ckpt") for each in (folder, folder / "alone"))
    assert ours["global_step"] == 8
    for key in "state_dict", "current_model_state":
        assert {type(value) for value in ours[key].values()} == {torch.Tensor}
        assert_close(ours[key], expected[key], **CLOSE)
    moments = (each["optimizer_states"][0]["state"] for each in (ours, expected))
    assert_close(*moments, **CLOSE)
    make_module(make_models()[0]).load_state_dict(ours["state_dict"])

    counts = torch.load(folder / "sampled-2.ckpt")["state_dict"]["model.head.class_counts"]
    assert counts.any()
    assert torch.equal(counts, sample_sparsely(sampling_model(), 1, folder / "alone", 2))


def test_stopped_on_two_ranks_and_resumed_on_three(tmp_path):
    run_job(2, stop, tmp_path)
    run_job(3, resume, tmp_path)
    run_job(1, compare_with_one_process, tmp_path)


def fit_in_other_ways(rank, size, folder):
    from lightning.pytorch.plugins import MixedPrecision

    from torch_ext._shards import meeting

    alone = one_process_model()
    frozen, early = make_models()[0], make_models()[0]
    for each in frozen, alone:
        each.backbone.requires_grad_(False)
    scaled = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 64.0))
    make_trainer(size, folder, max_epochs=1, plugins=[scaled]).fit(make_module(frozen))
    optimizer = adamw(alone)
    for step in 0, 2:
        optimizer.zero_grad()
        (alone(*batch(step)) / 2 + alone(*batch(step + 1)) / 2).backward()
        torch.nn.utils.clip_grad_norm_(alone.parameters(), MAX_NORM)
        optimizer.step()
    assert_close(frozen.head.to_linear().weight, alone.head.weight, rtol=0, atol=1e-3)

    early.tied = torch.nn.Embedding(CLASSES, FEATURES)
    early.tied.weight = early.head.weight
    with refused(r"head\.embed"):
        make_trainer(size, folder, max_epochs=1).fit(make_module(early))

    module = make_module(make_models()[0])
    module.hparams["net"] = module.model
    with refused(r'ignore=\["net"\]'):
        make_trainer(size, folder, max_epochs=1).fit(module)

    def make_head(module):
        module.model.head = te.DistributedFCSoftmax(FEATURES, CLASSES)

    with refused("ShardedHeadStrategy"):
        trainer = make_trainer(size, folder, max_epochs=1, strategy="ddp")
        trainer.fit(make_module(one_process_model(), make_head))

    # With the stock strategy, rank 0 alone writes the checkpoint.
    meeting.PATIENCE = timedelta(milliseconds=200)
    module = make_module(make_models()[0])
    te.exclude_from_ddp(module)
    trainer = make_trainer(size, folder, max_epochs=1, strategy="ddp", enable_checkpointing=False)
    trainer.fit(module)
    trainer.strategy.barrier = lambda *_: None  # which rank 0 will not reach
    if rank == 0:
        with refused("saving its share.*ShardedHeadStrategy"):
            trainer.save_checkpoint(folder / "half.ckpt")


def test_a_scaler_a_frozen_backbone_and_mistakes(tmp_path):
    run_job(2, fit_in_other_ways, tmp_path)


FROM_A_NOTEBOOK = """
import sys, torch
from tests.test_lightning import *
from torch_ext.lightning import ShardedHeadStrategy

model, alone = make_models()
strategy = ShardedHeadStrategy(start_method="fork")
make_trainer(2, sys.argv[1], max_epochs=1, strategy=strategy).fit(make_module(model))
make_trainer(1, sys.argv[1], max_epochs=1).fit(make_module(alone))
assert_close(model.state_dict(), alone.state_dict(), **CLOSE)
"""


def test_forked_ranks_hand_back_all_classes(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-c", FROM_A_NOTEBOOK, tmp_path], env=environment, check=True)
