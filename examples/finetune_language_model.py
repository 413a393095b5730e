"""Fine-tunes a Hugging Face causal language model on a text file, without building its logits.

python examples/finetune_language_model.py FILE [--model NAME]

It is a stock Trainer job but for the call of `te.fuse_lm_head`, and also runs under torchrun.
"""

import argparse
import math
from pathlib import Path
from typing import Any

import torch
import transformers
from job import RANK, RANKS, join_ranks, leave_ranks, say
from text_files import read_text
from torch import Tensor

import torch_ext as te

PROMPT_TOKENS = 8


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("text", type=Path, help="a text file")
    add("--encoding", help="the text's, unless it is UTF-8, UTF-16 or Windows-1252")
    add("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    add("--steps", type=int, default=50)
    add("--batch-size", type=int, default=8, help="sequences, rounded up to the same on each rank")
    add("--sequence-length", type=int, default=64)
    add("--learning-rate", type=float, default=1e-4)
    add("--no-dropout", action="store_true", help="any number of ranks then gives the same run")
    add("--new-tokens", type=int, default=20, help="how far to continue the text's start")
    add("--output", type=Path, default=Path("runs/language_model"))
    arguments = parser.parse_args()
    if min(arguments.steps, arguments.batch_size, arguments.new_tokens) < 1:
        parser.error("--steps, --batch-size and --new-tokens must be at least 1")
    if arguments.sequence_length < 2:
        parser.error("a sequence needs two tokens: one to read, and one to predict")
    if not arguments.text.is_file():
        parser.error(f"{arguments.text} is not a file")
    if arguments.output.is_file():
        parser.error(f"{arguments.output} is a file, not a folder")
    return arguments


def load_model(arguments: argparse.Namespace) -> transformers.PreTrainedModel:
    config = transformers.AutoConfig.from_pretrained(arguments.model)
    longest = max(arguments.sequence_length, PROMPT_TOKENS + arguments.new_tokens)
    if longest > (limit := getattr(config, "max_position_embeddings", longest)):
        raise SystemExit(f"the model takes at most {limit} tokens, but {longest} were asked for")
    if arguments.no_dropout:
        rates = [name for name, value in vars(config).items() if isinstance(value, float)]
        config.update({name: 0.0 for name in rates if "drop" in name})
    return transformers.AutoModelForCausalLM.from_pretrained(
        arguments.model, config=config, dtype=torch.float32
    )


def collate(sequences: list[Tensor]) -> dict[str, Tensor]:
    ids = torch.stack(sequences)
    return {"input_ids": ids, "labels": ids}  # the model shifts the labels


class Progress(transformers.TrainerCallback):
    def on_log(self, args: Any, state: Any, control: Any, logs: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            step = f"step {state.global_step:4}/{state.max_steps}"
            say(f"{step}  loss {logs['loss']:.5f}  gradient norm {logs['grad_norm']:.4f}")


def main() -> None:
    arguments = parse_arguments()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    text = read_text(arguments.text, arguments.encoding)
    device = join_ranks()
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    tokens = torch.tensor(tokenizer(text).input_ids)
    if len(tokens) < arguments.sequence_length:
        raise SystemExit(f"{arguments.text} has {len(tokens)} tokens, too few for one sequence")

    model = te.fuse_lm_head(load_model(arguments))

    settings = transformers.TrainingArguments(
        arguments.output,
        max_steps=arguments.steps,
        per_device_train_batch_size=math.ceil(arguments.batch_size / RANKS),
        learning_rate=arguments.learning_rate,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=device.type == "cpu",
        ddp_find_unused_parameters=False,
    )
    trainer = transformers.Trainer(
        model,
        settings,
        data_collator=collate,
        train_dataset=tokens.unfold(0, arguments.sequence_length, 1),
        processing_class=tokenizer,
        callbacks=[Progress()],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    say(f"{len(tokens)} tokens on {RANKS} rank(s)")
    trainer.train()
    trainer.save_model()
    say(f"saved the model in {arguments.output}")

    if RANK == 0:
        prompt = tokens[None, :PROMPT_TOKENS].to(model.device)
        sample = model.eval().generate(prompt, max_new_tokens=arguments.new_tokens, do_sample=False)
        say(f"sample: {tokenizer.decode(sample[0])!r}")
    leave_ranks()


if __name__ == "__main__":
    main()
