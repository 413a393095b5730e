"""Indexes whose checksum is right, but whose content is not."""

import copy
import json
import resource
import shutil
import signal
from pathlib import Path

import pytest
import torch
import torch.multiprocessing as mp
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_ext as te
from tests.fixture_models import EXTRA, FIXTURES, make_training_state
from tests.test_checkpoint import assert_refused, snapshot, write_index
from torch_ext import _checkpoint_index

WEIGHT = "model/head.weight"  # 5 x 4, in chunks of three and two rows


def new_state():
    model, optimizer = make_training_state()
    return model, [optimizer]


def released_checkpoint(folder):
    shutil.copytree(FIXTURES / "0.2.0" / "checkpoint", folder, dirs_exist_ok=True)
    return read_tensors(folder)


def read_tensors(folder):
    return json.loads((folder / "index.json").read_text())["tensors"]


@pytest.mark.parametrize(
    ("name", "chunk", "changes", "message"),
    [
        (WEIGHT, None, {"chunks": []}, r"do not cover \[5, 4\]"),
        (WEIGHT, 1, {"offsets": [2, 0]}, "do not cover"),  # a gap as large as the overlap
        (WEIGHT, 1, {"offsets": [4, 0]}, "do not cover"),
        (WEIGHT, 1, {"offsets": [-2, 0]}, "malformed chunk"),
        (WEIGHT, 1, {"file": "../x"}, "not one of the checkpoint's data files"),
        (WEIGHT, 1, {"file": "/dev/zero"}, "not one of the checkpoint's data files"),
        (WEIGHT, 1, {"file": f"data-{'0' * 32}/1.bin"}, "several data folders"),
        (WEIGHT, 1, {"start": 16, "end": 48}, "share bytes"),
        (WEIGHT, 1, {"crc32": []}, "number of checksums"),
        (WEIGHT, None, {"dtype": "float16"}, "do not fit its shape and dtype"),
        (WEIGHT, None, {"dtype": "load"}, "unsupported dtype"),
        (WEIGHT, None, {"shape": [0, 1 << 62, 1 << 62], "chunks": []}, "impossible shape"),
        ("objects", None, {"shape": [1 << 40]}, "do not cover"),
        ("objects", None, {"dtype": "int8"}, "no bytes named objects"),
    ],
)
def test_the_fault_is_named(tmp_path, name, chunk, changes, message):
    tensors = released_checkpoint(tmp_path)
    (tensors[name] if chunk is None else tensors[name]["chunks"][chunk]).update(changes)
    write_index(tmp_path, tensors)
    assert_refused(tmp_path, f"index.json is damaged: .*{message}", *new_state())


def test_an_index_that_fits_the_data_must_still_be_its_own(tmp_path):
    te.save_checkpoint(tmp_path, *new_state())
    tensors = read_tensors(tmp_path)
    tensors[WEIGHT]["dtype"] = "int32"
    write_index(tmp_path, tensors)
    assert_refused(tmp_path, "not the index that was saved with the data", *new_state())


@settings(max_examples=200)
@given(st.data())
def test_tilings_agree_with_counting_each_element(data):
    shape = data.draw(st.lists(st.integers(1, 3), max_size=3))
    boxes = [([0] * len(shape), shape)]
    for _ in range(data.draw(st.integers(0, 6)) if shape else 0):
        offsets, lengths = box = data.draw(st.sampled_from(boxes))
        axis = data.draw(st.integers(0, len(shape) - 1))
        if cut := data.draw(st.integers(0, lengths[axis] - 1)):
            first, second = copy.deepcopy(box), copy.deepcopy(box)
            first[1][axis], second[1][axis] = cut, lengths[axis] - cut
            second[0][axis] += cut
            boxes.remove(box)
            boxes += [first, second]
        elif data.draw(st.booleans()):
            offsets[axis] = data.draw(st.integers(0, 3))
    counts = torch.zeros([16] * len(shape))
    counts[tuple(slice(size) for size in shape)] = -1
    for box in boxes:
        counts[tuple(slice(start, start + size) for start, size in zip(*box, strict=True))] += 1
    chunks = [{"offsets": offsets, "shape": lengths} for offsets, lengths in boxes]
    assert _checkpoint_index._tiles(shape, chunks) == (not counts.any())


def places(node):
    """Each list or dict in an index, with each of its keys."""
    if isinstance(node, (dict, list)):
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from places(node[key])


def mutate(tensors, random, dtypes):
    parent, key = random.choice(list(places(tensors)))
    value, (other_parent, other_key) = parent[key], random.choice(list(places(tensors)))
    odd = [None, True, 1.0, float("nan"), "", "../x", "\0", [], {}, [[]], [1] * 99, -1, 0]
    odd += [1 << 30, 1 << 62, 1 << 70, [1 << 30], other_parent[other_key]]
    kind = random.randrange(5)
    if kind == 0:
        del parent[key]
    elif kind == 1 and isinstance(parent, list):
        parent.append(copy.deepcopy(value))
    elif kind > 2 and type(value) is int:
        parent[key] += random.choice([-4, -1, 1, 4])
    elif kind > 2 and key == "dtype":
        parent[key] = random.choice(dtypes)
    else:
        parent[key] = copy.deepcopy(random.choice(odd))


def fuzz(_, folder, is_released, examples):
    torch.set_num_threads(1)
    released_checkpoint(folder)
    state = new_state()
    te.load_checkpoint(folder, *state)
    right = snapshot(*state)
    dtypes = ["float16", "float64", "uint8", "qint32", "Tensor"]
    if not is_released:  # only the newer files can tell dtypes of one size apart
        te.save_checkpoint(folder, *state, EXTRA)
        dtypes += ["int32", "bool"]
    original = read_tensors(folder)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (256 << 20),) * 2)

    @settings(max_examples=examples)
    @given(st.randoms(use_true_random=True))
    def check(random):
        tensors = copy.deepcopy(original)
        for _ in range(random.choice([1, 1, 2, 3])):
            mutate(tensors, random, dtypes)
        write_index(folder, tensors)
        if random.random() < 0.1:
            text = bytearray((folder / "index.json").read_bytes())
            text[random.randrange(len(text))] = random.randrange(256)
            (folder / "index.json").write_bytes(text)
        state = new_state()
        expected = snapshot(*state)
        signal.alarm(10)  # which ends the process
        try:
            assert te.load_checkpoint(folder, *state) == EXTRA
            expected = right
        except ValueError:
            pass
        assert snapshot(*state) == expected

    check()


@pytest.mark.parametrize("is_released", [True, False])
def test_any_index_gives_a_refusal_or_the_right_state(tmp_path, is_released):
    mp.start_processes(fuzz, (tmp_path, is_released, 400), start_method="forkserver")
