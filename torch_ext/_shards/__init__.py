"""Keeps other tools from taking a head's shards for copies of one tensor.

    mark           what a Parameter carries to say that it is a shard
    marking        puts it there, with the hooks that follow from it
    gradient       its gradient, whose norm covers all ranks
    mesh_gradient  the same for a DTensor among plain tensors
    norms          that norm, which must not be summed over the ranks again
    sparse         the norm of a gradient that lists only some rows
    state          its entry in a state dict, which cannot be saved by one rank alone
    copies         recognises its bare copies as they are saved
    loading        this rank's part of a saved entry
    counts         the entries of a head that samples, which a state may lack
    optimizers     its optimizer state, and the optimizers that cannot train it
    coupling       whether an optimizer treats each class by itself
    replicas       whether something averages the heads of several groups
    wrappers       DistributedDataParallel, and modules that would share it
    gather         whole tensors from shards
    saving         whether all ranks save their shards
    meeting        whether all ranks have come to save or gather

What no hook can see, the ranks find by comparing fingerprints:
csrc/fc_softmax/ranks/shard_record.h.
"""
