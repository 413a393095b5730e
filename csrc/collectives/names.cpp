#include "collectives/names.h"

#include <torch/library.h>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include <string>

namespace torch_ext {
namespace {

ProcessGroupPtr registered(std::string_view name) {
  try {
    return c10d::resolve_process_group(std::string(name));
  } catch (const c10::Error&) {
    return nullptr;
  }
}

}  // namespace

ProcessGroupPtr resolve_group(std::string_view name) {
  if (name == "world" || name.starts_with("world:")) {
    auto world = registered("0");
    TORCH_CHECK(world,
                "torch_ext: expected a default process group, but there is none. Call "
                "torch.distributed.init_process_group first");
    TORCH_CHECK(name == "world" || name.substr(6) == std::to_string(world->getSize()),
                "torch_ext: this model expects ", name.substr(6), " ranks, but the job has ",
                world->getSize());
    return world;
  }
  if (auto group = registered(name)) return group;
  TORCH_CHECK(name.starts_with("ranks:"), "torch_ext: no process group is named \"", name, '"');
  const std::string_view list = name.substr(0, name.find('@'));
  auto group = registered(list);
  TORCH_CHECK(group, "torch_ext: this process is in no group of the ranks [", list.substr(6),
              "]. Only those ranks take part, and for a scripted or loaded model each must first "
              "call torch_ext.distributed.group([",
              list.substr(6), "])");
  return group;
}

// Python cannot read a backend's timeout, which the groups made for rank lists inherit.
TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  library.def("_timeout_ms(str group) -> int", [](std::string_view name) -> int64_t {
    const ProcessGroupPtr group = resolve_group(name);
    return group->getBackend(group->getDeviceTypes().at(0).type())
        ->getBackendOptions()
        ->timeout.count();
  });
}

}  // namespace torch_ext
