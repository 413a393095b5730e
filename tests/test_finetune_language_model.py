"""The language-model example on two ranks, against plain Hugging Face training in one process."""

import re

import pytest
import torch
import torch.nn.functional as F

from tests.launch import EXAMPLES, launch

transformers = pytest.importorskip("transformers")

MODEL = "distilbert/distilgpt2"
TEXT = "Each rank keeps a part of the vocabulary, and together they train one model.\n" * 4
STEPS, BATCH, LENGTH = 4, 3, 12


def test_matches_one_process(tmp_path):
    (tmp_path / "text").write_text(TEXT, "utf-16", newline="\r\n")
    sizes = ["--steps", STEPS, "--batch-size", BATCH, "--sequence-length", LENGTH]
    options = ["--no-dropout", "--new-tokens", 4, "--output", tmp_path / "tuned"]
    run = launch(EXAMPLES / "finetune_language_model.py", 2, tmp_path / "text", *sizes, *options)
    assert run.returncode == 0, run.stderr

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL).eval()
    tokens = torch.tensor(tokenizer(TEXT).input_ids)
    windows = tokens.unfold(0, LENGTH + 1, 1)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    generator = torch.Generator().manual_seed(0)
    expected = []
    for _ in range(STEPS):
        batch = windows[torch.randint(len(windows), (BATCH,), generator=generator)]
        loss = F.cross_entropy(model(batch[:, :-1]).logits.flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        expected.append([loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item()])
        optimizer.step()
        optimizer.zero_grad()
    printed = re.findall(r"loss (\S+)  gradient norm (\S+)", run.stdout)
    actual = [[float(number) for number in row] for row in printed]
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=0)

    tuned = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    ours, plain = (m(tokens[None]).logits.log_softmax(-1) for m in (tuned, model))
    torch.testing.assert_close(ours, plain, rtol=0, atol=0.02)
    continued = model.generate(tokens[None, :8], max_new_tokens=4, do_sample=False)
    assert repr(tokenizer.decode(continued[0])) in run.stdout
