"""Keeps other tools from taking a head's shards for copies of one tensor.

    mark        what a Parameter carries to say that it is a shard
    gradient    its gradient, whose norm covers all ranks
    state       its entry in a state dict, which cannot be saved by one rank alone
    optimizers  its optimizer state, and the optimizers that cannot train it
    wrappers    DistributedDataParallel, and modules that would share it
    gather      whole tensors from shards

What no hook can see, the ranks find by comparing fingerprints: csrc/fc_softmax/shard_record.h.
"""
