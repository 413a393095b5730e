"""The language-model example on two ranks, against the stock model's Trainer in one process."""

import re

import pytest
import torch

from tests.language_models import tiny, transformers
from tests.launch import EXAMPLES, launch

tokenizers = pytest.importorskip("tokenizers")

TEXT = "The output layer and the loss are one op, so the logits are never built.\n" * 4
STEPS, BATCH, LENGTH, RATE = 4, 4, 12, 1e-2


def test_matches_the_stock_model_in_one_process(tmp_path):
    bytes_alone = tokenizers.ByteLevelBPETokenizer()
    bytes_alone.train_from_iterator([""], show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=bytes_alone._tokenizer)
    tokenizer.save_pretrained(tmp_path / "model")
    tiny("gpt2").save_pretrained(tmp_path / "model")
    (tmp_path / "text").write_text(TEXT, "utf-16", newline="\r\n")
    run = launch(
        EXAMPLES / "finetune_language_model.py",
        2,
        *[tmp_path / "text", "--model", tmp_path / "model", "--output", tmp_path / "tuned"],
        *["--steps", STEPS, "--batch-size", BATCH, "--sequence-length", LENGTH],
        *["--learning-rate", RATE, "--no-dropout", "--new-tokens", 4],
    )
    assert run.returncode == 0, run.stderr

    model = tiny("gpt2", attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
    tokens = torch.tensor(tokenizer(TEXT).input_ids)
    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        learning_rate=RATE,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
    )
    rows = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, LENGTH, 1)]
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    trainer.train()
    expected = [[log["loss"], log["grad_norm"]] for log in trainer.state.log_history[:-1]]
    printed = re.findall(r"loss (\S+)  gradient norm (\S+)", run.stdout)
    actual = [[float(number) for number in row] for row in printed]
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=0)

    tuned = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    ours, own = (each.eval()(tokens[None, :LENGTH]).logits for each in (tuned, model))
    torch.testing.assert_close(ours, own, rtol=0, atol=1e-3)
    continued = model.generate(tokens[None, :8], max_new_tokens=4, do_sample=False)
    assert repr(tokenizer.decode(continued[0])) in run.stdout
