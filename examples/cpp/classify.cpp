// Classifies images with a model from export_classifier.py. There is no Python in the process.
#include <ATen/ops/empty.h>
#include <ATen/ops/stack.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch/csrc/jit/serialization/import.h>

#include <filesystem>
#include <fstream>
#include <iostream>

namespace {

namespace fs = std::filesystem;

// [3, height, width], in [-1, 1] as in training.
at::Tensor read_ppm(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  std::string magic;
  int64_t width = 0;
  int64_t height = 0;
  int brightest = 0;
  (file >> magic >> width >> height >> brightest).ignore();
  TORCH_CHECK(file && magic == "P6" && brightest == 255 && width > 0 && height > 0,
              "expected an 8-bit binary PPM image without comments at ", path);
  const at::Tensor pixels = at::empty({height, width, 3}, at::kByte);
  TORCH_CHECK(file.read(static_cast<char*>(pixels.data_ptr()), pixels.numel()), path,
              " is cut short");
  return pixels.permute({2, 0, 1}).div(127.5).sub(1);
}

std::vector<std::string> read_lines(const fs::path& path) {
  std::ifstream file(path);
  TORCH_CHECK(file, "cannot read ", path);
  std::vector<std::string> lines;
  for (std::string line; std::getline(file, line);) lines.push_back(line);
  return lines;
}

// The log-probabilities and ids of each image's best classes.
std::vector<at::Tensor> run(const fs::path& model, const at::Tensor& images) {
  const c10::InferenceMode inference;
  if (model.extension() == ".pt2") {
    return torch::inductor::AOTIModelPackageLoader(model).run({images});
  }
  const auto best = torch::jit::load(model).forward({images}).toTuple();
  return {best->elements()[0].toTensor(), best->elements()[1].toTensor()};
}

}  // namespace

int main(int count, char** arguments) try {
  TORCH_CHECK(count > 2, "usage: classify classifier.{pt,pt2} IMAGE.ppm...");
  const fs::path model = arguments[1];
  const std::vector<std::string> names = read_lines(model.parent_path() / "classes.txt");
  const std::vector<fs::path> paths(arguments + 2, arguments + count);
  std::vector<at::Tensor> images(paths.size());
  std::ranges::transform(paths, images.begin(), read_ppm);

  // An AOTInductor package checks neither sizes nor strides, unless it is told to.
  setenv("AOTI_RUNTIME_CHECK_INPUTS", "1", /*replace=*/0);
  const std::vector<at::Tensor> best = run(model, at::stack(images).contiguous());
  for (int64_t row = 0; row < std::ssize(paths); ++row) {
    std::cout << paths[row].string() << '\t' << names.at(best[1][row][0].item<int64_t>()) << '\t'
              << best[0][row][0].exp().item<float>() << '\n';
  }
} catch (const c10::Error& error) {
  std::cerr << error.what_without_backtrace() << '\n';
  return 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
