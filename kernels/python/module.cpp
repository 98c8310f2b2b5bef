// paceline._native. Its types are in src/paceline/_native.pyi.

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "../decoder.h"
#include "../encoder.h"
#include "fields.h"
#include "mapped_file.h"
#include "matrices.h"
#include "records.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace paceline {
namespace {

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (auto* kernels = supported_kernels(); *kernels; ++kernels) names.push_back((*kernels)->name);
  return names;
}

// Models that share these take turns, a step at a time.
struct ThreadPool {
  explicit ThreadPool(int threads) : pool(checked(threads)) {}

  static int checked(int threads) {
    require(threads > 0 && threads <= 1024, "threads must be from 1 to 1024");
    return threads;
  }

  Pool pool;
  std::mutex running;
};

// Keeps alive the Python objects whose memory a decoder or an encoder borrows.
template <class Network>
class Bound {
 public:
  template <class... Arguments>
  Bound(nb::object borrowed, ThreadPool& threads, Arguments&&... arguments)
      : borrowed_(borrowed),
        running_(threads.running),
        network_(std::forward<Arguments>(arguments)..., threads.pool) {}

  template <class Result, class Input>
  Result run(Result (Network::*method)(const Input&), const Input& step) {
    nb::gil_scoped_release released;
    std::lock_guard<std::mutex> lock(running_);
    return (network_.*method)(step);
  }

  nb::dict seconds() {
    std::lock_guard<std::mutex> lock(running_);
    nb::dict seconds;
    seconds["matmul"] = network_.timings().matmul;
    seconds["attention"] = network_.timings().attention;
    seconds["rest"] = network_.timings().rest;
    seconds["sampling"] = network_.timings().sampling;
    return seconds;
  }

 private:
  nb::object borrowed_;
  std::mutex& running_;
  Network network_;
};

void make_decoder(Bound<Decoder>* self, nb::object weights, nb::object given_cache, bool half_cache,
                  const std::string& instruction_set, ThreadPool& threads) {
  const auto cache = as<Array<uint8_t, 1>>(given_cache, "cache", /*convert=*/false);
  require(reinterpret_cast<uintptr_t>(cache.data()) % alignof(float) == 0,
          "the cache is not aligned");
  const CacheMemory memory{reinterpret_cast<std::byte*>(cache.data()), cache.size(), half_cache};
  new (self) Bound<Decoder>(nb::make_tuple(weights, given_cache), threads, read_model(weights),
                            memory, kernels_named(instruction_set));
}

void make_encoder(Bound<Encoder>* self, nb::object weights, const std::string& instruction_set,
                  ThreadPool& threads) {
  new (self)
      Bound<Encoder>(weights, threads, read_encoder_model(weights), kernels_named(instruction_set));
}

nb::object to_array(Vectors vectors) {
  const size_t size = vectors.size, texts = size ? vectors.values.size() / size : 0;
  return nb::ndarray<nb::numpy, float>(vectors.values.data(), {texts, size})
      .cast(nb::rv_policy::copy);
}

std::optional<Reading> sample(Array<const float, 1> logits, nb::handle row) {
  require(logits.size() > 0, "there are no logits");
  const Readout readout = read_draw(row);
  Sampler::check(readout, logits.size());
  std::vector<float> padded(round_up(logits.size(), kWidth));
  std::copy_n(logits.data(), logits.size(), padded.data());
  return Sampler(fastest(), logits.size()).read(padded.data(), readout);
}

}  // namespace

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);  // a daemon thread may still hold a decoder at exit
  module.attr("PANEL_OUTPUTS") = kWidth;
  module.attr("GROUP_INPUTS") = kGroup;
  module.attr("FORMAT_VERSION") = kFormatVersion;

  bind_matrices(module);

  nb::class_<Reading>(module, "Reading")
      .def_ro("token", &Reading::token)
      .def_ro("logprob", &Reading::logprob)
      .def_ro("top", &Reading::top)
      .def_ro("labels", &Reading::labels);

  nb::class_<CacheLayout>(module, "CacheLayout")
      .def(
          "__init__",
          [](CacheLayout* layout, nb::iterable mixers, bool half) {
            std::vector<MixerShape> shapes;
            for (nb::handle mixer : mixers) shapes.push_back(read_mixer_shape(mixer));
            new (layout) CacheLayout(shapes, half);
          },
          "mixers"_a, "half"_a)
      .def_ro("block_bytes", &CacheLayout::block_bytes)
      .def_ro("full_attention", &CacheLayout::full_attention)
      .def_ro("window_tokens", &CacheLayout::window_tokens)
      .def_ro("window_blocks", &CacheLayout::window_blocks)
      .def_ro("state_blocks", &CacheLayout::state_blocks);

  nb::class_<ThreadPool>(module, "ThreadPool").def(nb::init<int>());

  nb::class_<Bound<Decoder>>(module, "Decoder")
      .def("__init__", make_decoder, "weights"_a, "cache"_a, "half_cache"_a, "instruction_set"_a,
           "threads"_a, nb::keep_alive<1, 6>())
      .def("run", [](Bound<Decoder>& self,
                     nb::handle step) { return self.run(&Decoder::run, read_step(step)); })
      .def("pool",
           [](Bound<Decoder>& self, nb::handle step) {
             return to_array(self.run(&Decoder::pool, read_step(step)));
           })
      .def("seconds", &Bound<Decoder>::seconds);

  nb::class_<Bound<Encoder>>(module, "Encoder")
      .def("__init__", make_encoder, "weights"_a, "instruction_set"_a, "threads"_a,
           nb::keep_alive<1, 4>())
      .def("pool",
           [](Bound<Encoder>& self, nb::handle step) {
             return to_array(self.run(&Encoder::pool, read_text_step(step)));
           })
      .def("seconds", &Bound<Encoder>::seconds);

  module.def("instruction_sets", instruction_sets);
  module.def("sample", sample);
  module.def("take_lease", take_lease);
  module.def("holds_lease", holds_lease);
  module.def("release_lease", release_lease);
  module.def(
      "replace_with_copy",
      [](const Array<const uint8_t, 1>& mapping, int descriptor) {
        return replace_with_copy(const_cast<uint8_t*>(mapping.data()), mapping.size(), descriptor);
      },
      "mapping"_a.noconvert(), "descriptor"_a, nb::call_guard<nb::gil_scoped_release>());
  module.def(
      "only_read",
      [](const Array<const uint8_t, 1>& data) {
        return fastest().only_read(reinterpret_cast<const std::byte*>(data.data()), data.size());
      },
      nb::call_guard<nb::gil_scoped_release>());
  module.def(
      "only_multiply", [](int64_t multiply_adds) { return fastest().only_multiply(multiply_adds); },
      nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace paceline
