"""`fuse_lm_head`: a language model's own forward, run without its logits.

While a fused model computes a loss, its output layer (`layer.py`) returns a stand-in for the logits
(`logits.py`). The stand-in records what the model does to it, until `F.cross_entropy` turns it into
a loss (`loss.py`). `fuse.py` installs all this, after a trial beside the stock model (`trial.py`).
"""
