"""Fine-tunes a Hugging Face causal language model on a text file, with its vocabulary sharded.

torchrun --nproc-per-node 2 examples/finetune_language_model.py FILE [--model NAME]

One head holds the tied input and output embeddings. The transformer between them is in DDP.
"""

import argparse
from pathlib import Path

import torch
import transformers
from job import RANK, RANKS, join_ranks, leave_ranks, say
from text_files import read_text
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import torch_ext as te


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("text", type=Path, help="a text file")
    add("--encoding", help="the text's, unless it is UTF-8, UTF-16 or Windows-1252")
    add("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    add("--steps", type=int, default=50)
    add("--batch-size", type=int, default=8, help="sequences, over all ranks")
    add("--sequence-length", type=int, default=64)
    add("--learning-rate", type=float, default=1e-4)
    add("--no-dropout", action="store_true", help="any number of ranks then gives the same run")
    add("--new-tokens", type=int, default=20, help="how far to continue the text's start")
    add("--output", type=Path, default=Path("runs/language_model"))
    arguments = parser.parse_args()
    if arguments.batch_size < RANKS or arguments.sequence_length < 1:
        parser.error("each rank needs a sequence, and each sequence a token")
    if not arguments.text.is_file():
        parser.error(f"{arguments.text} is not a file")
    return arguments


class ShardedEmbedding(nn.Module):
    """Takes the place of an nn.Embedding, and holds the head."""

    def __init__(self, head: te.DistributedFCSoftmax) -> None:
        super().__init__()
        self.head = head

    def forward(self, ids: Tensor) -> Tensor:
        return self.head.embed(ids)


class ShardedLanguageModel(nn.Module):
    """Takes over a pretrained model's transformer, and this rank's part of its vocabulary."""

    def __init__(self, pretrained: transformers.PreTrainedModel, probe: Tensor) -> None:
        super().__init__()
        embedding, output = pretrained.get_input_embeddings(), pretrained.get_output_embeddings()
        if output.weight is not embedding.weight:
            raise SystemExit("the model's input and output embeddings must be tied")
        with torch.no_grad():
            expected = pretrained.eval()(probe).logits
        head = te.DistributedFCSoftmax(
            output.in_features,
            output.out_features,
            bias=output.bias is not None,
            softcap=getattr(pretrained.config, "final_logit_softcapping", None),
            device=probe.device,
        )
        head.load_state_dict(output.state_dict())  # takes this rank's rows
        self.body = pretrained.base_model
        self.body.set_input_embeddings(ShardedEmbedding(head))
        pretrained.set_output_embeddings(None)
        with torch.no_grad():
            if not torch.allclose(head.logits(self.features(probe)), expected, 1e-3, 1e-2):
                raise SystemExit("the model scales its embeddings or logits, which this cannot do")

    @property
    def head(self) -> te.DistributedFCSoftmax:
        return self.body.get_input_embeddings().head

    def features(self, ids: Tensor) -> Tensor:
        return self.body(input_ids=ids, use_cache=False).last_hidden_state

    def forward(self, sequences: Tensor) -> Tensor:
        return self.head(self.features(sequences[:, :-1]), sequences[:, 1:])

    @torch.no_grad()
    def continue_greedily(self, ids: Tensor, new_tokens: int) -> Tensor:
        for _ in range(new_tokens):
            _, best = self.head.topk(self.features(ids)[:, -1], k=1)
            ids = torch.cat([ids, best], 1)
        return ids

    def gather_into(self, pretrained: transformers.PreTrainedModel) -> None:
        """Gives the pretrained model its whole vocabulary back."""
        output = self.head.to_linear()
        embedding = nn.Embedding(*output.weight.shape, device="meta")
        embedding.weight = output.weight
        pretrained.set_input_embeddings(embedding)
        pretrained.set_output_embeddings(output)


def train(model: ShardedLanguageModel, tokens: Tensor, arguments: argparse.Namespace) -> None:
    model.train(not arguments.no_dropout)
    te.exclude_from_ddp(model)
    wrapped = DistributedDataParallel(model) if RANKS > 1 else model
    optimizer = torch.optim.AdamW(model.parameters(), arguments.learning_rate, fused=True)
    windows = tokens.unfold(0, arguments.sequence_length + 1, 1)
    generator = torch.Generator().manual_seed(0)
    for step in range(1, arguments.steps + 1):
        picks = torch.randint(len(windows), (arguments.batch_size,), generator=generator)
        loss = wrapped(windows[picks.tensor_split(RANKS)[RANK]])
        loss.backward()
        norm = te.clip_grad_norm_(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        say(f"step {step:4}/{arguments.steps}  loss {loss.item():.5f}  gradient norm {norm:.4f}")


def main() -> None:
    arguments = parse_arguments()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    text = read_text(arguments.text, arguments.encoding)
    device = join_ranks()
    torch.manual_seed(RANK)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    tokens = torch.tensor(tokenizer(text).input_ids, device=device)
    if len(tokens) <= arguments.sequence_length:
        raise SystemExit(f"{arguments.text} has {len(tokens)} tokens, too few for one sequence")
    pretrained = transformers.AutoModelForCausalLM.from_pretrained(
        arguments.model, dtype=torch.float32
    ).to(device)
    prompt = tokens[None, :8]
    longest = max(arguments.sequence_length, prompt.size(1) + arguments.new_tokens)
    if longest > (limit := getattr(pretrained.config, "max_position_embeddings", longest)):
        raise SystemExit(f"the model takes at most {limit} tokens, but {longest} were asked for")

    model = ShardedLanguageModel(pretrained, prompt)
    say(f"{len(tokens)} tokens, vocabulary of {model.head.num_classes} on {RANKS} rank(s)")
    train(model, tokens, arguments)
    continued = model.eval().continue_greedily(prompt, arguments.new_tokens)
    say(f"sample: {tokenizer.decode(continued[0])!r}")

    model.gather_into(pretrained)
    if RANK == 0:
        pretrained.save_pretrained(arguments.output)
        tokenizer.save_pretrained(arguments.output)
    say(f"saved the model in {arguments.output}")
    leave_ranks()


if __name__ == "__main__":
    main()
