// The C++ API. Every function goes through the dispatcher, so autograd and autocast apply.
#pragma once

#include <torch_ext/channel_shuffle.h>
#include <torch_ext/collectives.h>
#include <torch_ext/export.h>
#include <torch_ext/fc_softmax.h>
#include <torch_ext/minmax.h>
#include <torch_ext/scatter.h>
