"""The recommender example, launched as a user would."""

import json
import re

from tests.launch import EXAMPLES, launch


def test_comes_near_the_best_recall():
    options = "--items", 20_000, "--sample-rate", 0.05, "--steps", 300, "--test-users", 2000
    run = launch(EXAMPLES / "train_recommender.py", 2, *options)
    assert run.returncode == 0, run.stderr
    best, *_, reached = map(float, re.findall(r"recall@10 (?:is )?([\d.]+)", run.stdout))
    assert 0.8 * best < reached < 1.05 * best
    history, recommended = map(json.loads, re.findall(r"\[.*\]", run.stdout))
    assert len(set(recommended) - set(history)) == 10
