#pragma once

#define TORCH_EXT_API __attribute__((visibility("default")))
