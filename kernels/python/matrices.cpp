#include "matrices.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cmath>

#include "../buffer.h"
#include "../weights/ggml.h"
#include "../weights/rounding.h"
#include "fields.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace paceline {
namespace {

void check_panels(const Array<uint8_t, 2>& panels, Format format, int outputs, int columns) {
  require(panels.shape(0) == size_t(divide_up(outputs, kWidth)) &&
              panels.shape(1) == panel_bytes(format, round_up(columns, kGroup)),
          "the panels do not fit these rows");
}

std::byte* panel_at(const Array<uint8_t, 2>& panels, size_t panel) {
  return reinterpret_cast<std::byte*>(panels.data()) + panel * panels.shape(1);
}

// False if a weight is not a number, or so large that its square is not.
bool are_usable(const Array<const float, 2>& rows) {
  int unusable = 0;
  for (size_t i = 0, size = rows.size(); i < size; ++i) {
    unusable |= !(std::fabs(rows.data()[i]) < 1e15f);
  }
  return !unusable;
}

const float* checked_scales(const Array<const float, 1>& scales, int inputs) {
  require(scales.size() == size_t(inputs), "there must be a scale for each input");
  return scales.data();
}

// Each of these three returns false if the weights are not usable.

bool pack(Array<const float, 2> rows, Format format, Array<uint8_t, 2> panels) {
  const size_t outputs = rows.shape(0), inputs = rows.shape(1), padded = round_up(inputs, kGroup);
  require(!has_blocks(format), "floats cannot be packed in this format");
  check_panels(panels, format, outputs, inputs);
  nb::gil_scoped_release released;
  if (!are_usable(rows)) return false;
  std::vector<float> staged(kWidth * padded);
  for (size_t panel = 0; panel < panels.shape(0); ++panel) {
    for (size_t r = 0, row = panel * kWidth; r < kWidth; ++r, ++row) {
      if (row < outputs) {
        std::copy_n(rows.data() + row * inputs, inputs, &staged[r * padded]);
      } else {
        std::fill_n(&staged[r * padded], inputs, 0.0f);
      }
    }
    fastest().pack(format, staged.data(), padded, panel_at(panels, panel));
  }
  return true;
}

bool pack_ggml_rows(Array<const uint8_t, 2> rows, int columns, Format format,
                    Array<uint8_t, 2> panels) {
  const int outputs = rows.shape(0);
  require(columns > 0 && rows.shape(1) > 0 && rows.shape(1) == ggml_row_bytes(format, columns),
          "the rows are not whole blocks of this format");
  check_panels(panels, format, outputs, columns);
  nb::gil_scoped_release released;
  for (int first = 0; first < outputs; first += kWidth) {
    if (!pack_ggml(format, &rows(first, 0), std::min(kWidth, outputs - first), columns,
                   panel_at(panels, first / kWidth))) {
      return false;
    }
  }
  return true;
}

bool pack_rounded(Array<const float, 2> rows, Format format, Array<uint8_t, 2> panels,
                  std::optional<Array<const float, 1>> input_scales, const Feedback* feedback) {
  const int outputs = rows.shape(0), columns = rows.shape(1), inputs = round_up(columns, kGroup);
  require(can_round_to(format), "floats cannot be rounded to this format");
  require(!feedback || feedback->inputs() == inputs, "the feedback is for another matrix");
  check_panels(panels, format, outputs, columns);
  const float* scales = input_scales ? checked_scales(*input_scales, inputs) : nullptr;
  nb::gil_scoped_release released;
  if (!are_usable(rows)) return false;
  round_rows(format, rows.data(), outputs, columns, scales, feedback, panel_at(panels, 0));
  return true;
}

void multiply(nb::handle packed, Array<const float, 2> rows, Array<float, 2> outputs,
              const std::string& instruction_set) {
  const Kernels& kernels = kernels_named(instruction_set);
  const Matrix matrix = read_matrix(packed);
  require(rows.shape(1) == size_t(matrix.inputs) && outputs.shape(0) == rows.shape(0) &&
              outputs.shape(1) == size_t(matrix.panels) * kWidth,
          "the rows and outputs do not fit this matrix");
  Rows<std::byte> operands;
  operands.reserve(rows.shape(0), operand_bytes(matrix.format, matrix.inputs));
  for (size_t row = 0; row < rows.shape(0); ++row) {
    kernels.prepare_operand(matrix, &rows(row, 0), operands[row]);
  }
  kernels.multiply({matrix, 0, matrix.panels, operands[0], int(rows.shape(0)), Epilogue::kStore, 1,
                    outputs.data(), outputs.shape(1)});
}

const PanelPlace* read_places(nb::handle from, const Matrix& matrix, size_t bytes) {
  const auto array = borrowed<const int64_t, 2>(from, "places");
  require(
      has_blocks(matrix.format) && array.shape(0) == size_t(matrix.panels) && array.shape(1) == 2,
      "a matrix's places do not fit it");
  const auto* places = reinterpret_cast<const PanelPlace*>(array.data());
  for (int panel = 0; panel < matrix.panels; ++panel) {
    const auto [offset, format] = places[panel];
    require(format >= int(Format::kQ4_0) && format <= int(Format::kInt5) && offset >= 0 &&
                offset + panel_bytes(Format(format), matrix.inputs) <= bytes,
            "a panel lies outside its matrix");
  }
  return places;
}

}  // namespace

Matrix read_matrix(nb::handle from) {
  const auto stored = borrowed<const uint8_t, 1>(from, "stored");
  Matrix matrix{field<Format>(from, "format"), field<int>(from, "inputs"),
                field<int>(from, "panels"), reinterpret_cast<const std::byte*>(stored.data())};
  require(matrix.inputs > 0 && matrix.inputs % kGroup == 0 && matrix.panels > 0,
          "a matrix's size is out of range");
  require(reinterpret_cast<uintptr_t>(stored.data()) % alignof(float) == 0,
          "a matrix is not aligned");
  if (from.attr("places").is_none()) {
    require(stored.size() / matrix.panels >= panel_bytes(matrix.format, matrix.inputs),
            "a matrix's panels do not fit its format and inputs");
  } else {
    matrix.places = read_places(from, matrix, stored.size());
  }
  if (!from.attr("input_scales").is_none()) {
    matrix.input_scales =
        checked_scales(borrowed<const float, 1>(from, "input_scales"), matrix.inputs);
  }
  if (!from.attr("samples").is_none()) {
    matrix.samples = field<InputSamples*>(from, "samples");
    require(has_blocks(matrix.format) && matrix.samples->inputs() == matrix.inputs,
            "the samples are for another matrix");
  }
  return matrix;
}

Embedding read_embedding_table(nb::handle from) {
  if (nb::hasattr(from, "format")) return {Embedding::Type::kMatrix, nullptr, 0, read_matrix(from)};
  const auto type = field<std::string>(from, "dtype");
  require(type == "BF16" || type == "F16" || type == "F32", "the embedding's type is unknown");
  const auto stored = borrowed<const uint8_t, 1>(from, "stored");
  return {type == "BF16"  ? Embedding::Type::kBfloat16
          : type == "F16" ? Embedding::Type::kFloat16
                          : Embedding::Type::kFloat32,
          reinterpret_cast<const std::byte*>(stored.data()), stored.size()};
}

void bind_matrices(nb::module_& module) {
  nb::enum_<Format>(module, "Format")
      .value("INT8", Format::kInt8)
      .value("BFLOAT16", Format::kBfloat16)
      .value("FLOAT32", Format::kFloat32)
      .value("Q4_0", Format::kQ4_0)
      .value("Q5_0", Format::kQ5_0)
      .value("Q8_0", Format::kQ8_0)
      .value("Q4_K", Format::kQ4_K)
      .value("Q5_K", Format::kQ5_K)
      .value("Q6_K", Format::kQ6_K)
      .value("IQ4_NL", Format::kIQ4_NL)
      .value("IQ4_XS", Format::kIQ4_XS)
      .value("MXFP4", Format::kMXFP4)
      .value("INT4", Format::kInt4)
      .value("INT5", Format::kInt5);
  nb::class_<InputSamples>(module, "InputSamples")
      .def("__init__",
           [](InputSamples* self, int inputs, int capacity) {
             require(inputs > 0 && inputs % kGroup == 0 && capacity >= 0, "a size is out of range");
             new (self) InputSamples(inputs, capacity);
           })
      .def_prop_ro("seen", &InputSamples::seen)
      .def_prop_ro("squares", &InputSamples::squares);
  nb::class_<Feedback>(module, "Feedback")
      .def("__init__",
           [](Feedback* self, const InputSamples& samples, Array<const float, 1> input_scales) {
             const float* scales = checked_scales(input_scales, samples.inputs());
             nb::gil_scoped_release released;
             new (self) Feedback(fastest(), samples, scales);
           });
  module.def("pack_rounded", pack_rounded, "rows"_a, "format"_a, "panels"_a.noconvert(),
             "input_scales"_a.none(), "feedback"_a.none());
  module.def("panel_bytes", panel_bytes);
  module.def("pack", pack, "rows"_a, "format"_a, "panels"_a.noconvert());
  module.def("pack_ggml", pack_ggml_rows, "rows"_a, "columns"_a, "format"_a,
             "panels"_a.noconvert());
  module.def("multiply", multiply, "matrix"_a, "rows"_a, "outputs"_a.noconvert(),
             "instruction_set"_a);
}

}  // namespace paceline
