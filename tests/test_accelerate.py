"""torch_ext.accelerate.prepare and the Transformers Trainer, with the real packages."""

from datetime import timedelta
from pathlib import Path

import safetensors.torch
import torch
from torch.optim.swa_utils import AveragedModel
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import torch_ext as te
from tests.jobs import (
    CLASSES,
    FEATURES,
    MAX_NORM,
    ROWS,
    Classifier,
    adamw,
    assert_same,
    batch,
    clip,
    make_models,
    one_process_model,
    refused,
    sampling_model,
    train,
)
from tests.ranks import run_job
from torch_ext._shards import meeting

CLOSE = {"rtol": 1e-5, "atol": 1e-5}


def rows_of(steps):
    return [torch.cat(parts) for parts in zip(*map(batch, steps), strict=True)]


def train_alone(steps):
    """Each step takes two batches."""
    alone = one_process_model()
    optimizer, average = adamw(alone), AveragedModel(alone)
    for step in range(steps):
        optimizer.zero_grad()
        alone(*rows_of([2 * step, 2 * step + 1])).backward()
        clip(alone)
        optimizer.step()
        average.update_parameters(alone)
    return alone, optimizer, average


def run_steps(rank, size, folder, first, end):
    from accelerate import Accelerator

    from torch_ext.accelerate import prepare

    if first == 0:  # the head comes before the process group, or after it
        model, _ = make_models()
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    if first > 0:
        model, _ = make_models()
    loader = DataLoader(TensorDataset(*rows_of(range(2 * first, 2 * end))), ROWS // size)
    model, optimizer, loader = prepare(accelerator, model, adamw(model), loader)
    assert len(model.module.head.weight) < CLASSES
    accelerator.register_for_checkpointing(average := AveragedModel(model.module))
    if first > 0:
        accelerator.load_state(folder / f"after-{first}")
    for rows in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(*rows))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), MAX_NORM)
            optimizer.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            average.update_parameters(model.module)
    accelerator.save_state(folder / f"after-{end}")
    accelerator.save_model(model, folder / "model")
    alone, alone_optimizer, alone_average = train_alone(end)
    assert_same(model, alone, optimizer, alone_optimizer, **CLOSE)
    assert_same(average, alone_average, **CLOSE)

    accelerator.free_memory()
    accelerator._custom_objects.clear()
    model, alone = sampling_model(), make_models(sample_rate=0.5, group=[rank])[0]
    model, optimizer = prepare(accelerator, model, te.optim.AdamW(model.parameters(), 0.1))
    if first > 0:
        accelerator.load_state(folder / "sampled")
    accelerator.wait_for_everyone()
    train(model, optimizer, range(first, end))
    accelerator.save_state(folder / "sampled")
    train(alone, adamw(alone), range(end), place=(0, 1))
    head, whole = model.module.head, alone.head.class_counts
    assert head.counted_steps == end
    assert torch.equal(head.class_counts, whole[head.class_start : head.class_end])


def test_stopped_on_two_ranks_and_resumed_on_three(tmp_path):
    run_job(2, run_steps, tmp_path, 0, 3)
    run_job(3, run_steps, tmp_path, 3, 6)
    for name in "after-6", "model":
        saved = safetensors.torch.load_file(tmp_path / name / "model.safetensors")
        assert_close(saved, dict(train_alone(6)[0].state_dict()), **CLOSE)


def prepare_in_other_ways(rank, size, folder):
    from accelerate import Accelerator

    from torch_ext.accelerate import prepare

    # The optimizer has state for the whole head, and the head is a model of its own.
    model, alone = make_models()
    optimizer, alone_optimizer = adamw(model), adamw(alone)
    train(model, optimizer, [0], place=(0, 1))
    accelerator = Accelerator(cpu=True)
    model.backbone, model.head, optimizer = prepare(
        accelerator, model.backbone, model.head, optimizer
    )
    train(model, optimizer, [1, 2])
    train(alone, alone_optimizer, range(3))
    assert_same(model, alone, optimizer, alone_optimizer)

    stock = Accelerator(cpu=True)
    with refused(r"torch_ext\.accelerate\.prepare"):
        stock.prepare(make_models()[0])
    stock.free_memory()
    te.exclude_from_ddp(model := make_models()[0])
    stock.prepare(model)
    if rank == 0:
        with refused(r"torch_ext\.accelerate\.prepare"):
            stock.save_state(folder)


def test_a_separate_head_and_the_stock_prepare(tmp_path):
    run_job(2, prepare_in_other_ways, tmp_path)


def mix_precision(rank, size):
    from accelerate import Accelerator

    from torch_ext.accelerate import prepare

    accelerator = Accelerator(cpu=True, mixed_precision="bf16")
    model, alone = make_models()
    model, optimizer = prepare(accelerator, model, adamw(model))
    norms = train(model, optimizer, range(3))
    assert_close(norms, train(alone, adamw(alone), range(3)), rtol=0.02, atol=0)
    assert_same(model, alone, rtol=0, atol=0.02)
    assert te.distributed.all_gather(norms[-1]).unique().numel() == 1


def test_mixed_precision():
    run_job(2, mix_precision)


def use_transformers(rank, size, folder):
    import transformers

    class Config(transformers.PretrainedConfig):
        model_type = "classifier"

    class Model(transformers.PreTrainedModel):
        config_class = Config

        def __init__(self, config):
            super().__init__(config)
            self.body = Classifier(te.DistributedFCSoftmax(FEATURES, CLASSES, **head_options))
            self.body.head._keep_counts()
            self.post_init()

        def forward(self, input, labels):
            return {"loss": self.body(input, labels)}

    class Rows(TensorDataset):
        def __getitem__(self, index):
            return dict(zip(["input", "labels"], super().__getitem__(index), strict=True))

    head_options = {"class_weight": torch.full([CLASSES], 2.0)}
    whole = Model(Config())
    whole.body.load_state_dict(one_process_model().state_dict())
    counts = whole.body.head.class_counts.add_(2**24 + 1)
    whole.save_pretrained(folder / f"whole-{rank}")
    loaded = Model.from_pretrained(folder / f"whole-{rank}")
    assert type(loaded.body.head.class_counts) is torch.Tensor
    assert torch.equal(loaded.body.head.class_counts, counts)
    assert_close(loaded(*batch(0))["loss"], one_process_model()(*batch(0)))

    headless = {key: value for key, value in whole.state_dict().items() if "head" not in key}
    whole.save_pretrained(folder / f"headless-{rank}", state_dict=headless)
    drawn = Model.from_pretrained(folder / f"headless-{rank}").body.head
    assert 0.3 < drawn.weight.abs().max() <= FEATURES**-0.5
    assert len(drawn.bias.unique()) == CLASSES
    assert drawn.class_counts.count_nonzero() == drawn.counted_steps == 0

    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        per_device_train_batch_size=ROWS // size,
        gradient_accumulation_steps=2,
        num_train_epochs=1,
        max_grad_norm=MAX_NORM,
        lr_scheduler_type="constant",
        train_sampling_strategy="sequential",
        save_strategy="no",
        disable_tqdm=True,
    )
    model = Model.from_pretrained(folder / f"whole-{rank}")
    assert model.body.head.group_size == size
    te.exclude_from_ddp(model)
    rows, optimizers = Rows(*rows_of(range(6))), (adamw(model), None)
    transformers.Trainer(model, arguments, train_dataset=rows, optimizers=optimizers).train()
    model.body.head.class_counts = model.body.head.counted_steps = None
    assert_same(model, train_alone(3)[0], **CLOSE)

    meeting.PATIENCE = timedelta(milliseconds=200)
    if rank == 0:
        with refused(r"te\.full_state_dict"):
            model.save_pretrained(folder / "half")


def test_the_trainer_and_pretrained_models(tmp_path):
    run_job(2, use_transformers, tmp_path)


def follow_the_trainers_recipe(rank, size, folder, checkpoint):
    """Runs the manual's classes on rows of which a third are ignored, unevenly over the ranks."""
    page = (Path(__file__).parents[1] / "docs" / "tools.md").read_text()
    recipe = page[page.index("import torch\nimport transformers") : page.index("\narguments = ")]
    exec(recipe, names := {"__name__": "__main__"})
    arguments = names["transformers"].TrainingArguments(
        folder,
        use_cpu=True,
        max_steps=4,
        save_steps=2,
        per_device_train_batch_size=ROWS // size,
        gradient_accumulation_steps=2,
        learning_rate=0.05,
        adam_epsilon=1e-3,
        max_grad_norm=MAX_NORM,
        train_sampling_strategy="sequential",
        disable_tqdm=True,
    )
    torch.manual_seed(0)
    inputs, labels = torch.randn(8 * ROWS, 32), torch.randint(1001, (8 * ROWS,))
    labels[torch.rand(8 * ROWS) < 0.3] = -100
    state = {"backbone": torch.nn.Linear(32, 16), "head": torch.nn.Linear(16, 1001)}
    model = names["Model"]()
    model.load_state_dict(torch.nn.ModuleDict(state).state_dict())
    te.exclude_from_ddp(model)
    rows = [{"input": x, "labels": int(y)} for x, y in zip(inputs, labels, strict=True)]
    names["Trainer"](model, arguments, train_dataset=rows).train(checkpoint)


def test_the_trainers_recipe_resumes_and_follows_one_process(tmp_path):
    run_job(1, follow_the_trainers_recipe, tmp_path / "alone", None)
    run_job(2, follow_the_trainers_recipe, tmp_path / "first", None)
    run_job(2, follow_the_trainers_recipe, tmp_path / "last", str(tmp_path / "first/checkpoint-2"))
    alone, *others = (
        safetensors.torch.load_file(tmp_path / name / "checkpoint-4" / "model.safetensors")
        for name in ("alone", "first", "last")
    )
    assert_close(others, [alone] * 2, **CLOSE)
