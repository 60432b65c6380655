#include "ffi/call.h"

#include <algorithm>

namespace jaxgemm {
namespace {

constexpr std::string_view kAxes = "ijrc";

// Kernels index an axis with an int, and may look up to a few tiles past its end.
constexpr int64_t kMaxAxisSize = (int64_t{1} << 31) - 4096;

DType to_dtype(std::string_view name, ffi::DataType type) {
  switch (type) {
    case ffi::DataType::F64:
      return DType::kF64;
    case ffi::DataType::F32:
      return DType::kF32;
    case ffi::DataType::BF16:
      return DType::kBF16;
    case ffi::DataType::F16:
      return DType::kF16;
    case ffi::DataType::F8E4M3FN:
      return DType::kE4M3;
    case ffi::DataType::F8E5M2:
      return DType::kE5M2;
    case ffi::DataType::F4E2M1FN:
    case ffi::DataType::S4:  // Prepared.
      return DType::kE2M1;
    case ffi::DataType::U8:
      return DType::kE8M0;
    case ffi::DataType::S32:
      return DType::kI32;
    default:
      throw std::invalid_argument(concat("no kernel takes '", name, "' as ", type));
  }
}

// Removes and returns what precedes the first `separator`.
std::string_view take_until(std::string_view& text, char separator) {
  const std::string_view head = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(head.size() + 1, text.size()));
  return head;
}

}  // namespace

Call::Call(ffi::Context context, ffi::RemainingArgs arguments, ffi::RemainingRets results,
           ffi::Dictionary attributes)
    : context_(context), attributes_(attributes) {
  std::string_view list = text("buffers");
  const size_t count = arguments.size() + results.size();
  require(size_t(std::count(list.begin(), list.end(), ',')) + 1 == count, "the call has ", count,
          " buffers, but names '", list, "'");
  buffers_.reserve(count);
  for (size_t i = 0; i < count; ++i) {
    std::string_view entry = take_until(list, ',');
    const std::string_view name = take_until(entry, ':');
    buffers_.push_back({name, entry,
                        i < arguments.size()
                            ? *arguments.get<ffi::AnyBuffer>(i)
                            : **results.get<ffi::AnyBuffer>(i - arguments.size())});
  }
}

const Call::Buffer* Call::find(std::string_view name) const {
  for (const Buffer& buffer : buffers_) {
    if (buffer.name == name) return &buffer;
  }
  return nullptr;
}

Matrix Call::optional_matrix(std::string_view name) const {
  return find(name) ? matrix(name) : Matrix{};
}

Matrix Call::matrix(std::string_view name) const {
  const Buffer* buffer = find(name);
  require(buffer != nullptr, "the call lacks the buffer '", name, "'");
  const std::string_view layout = buffer->layout;
  const auto dimensions = buffer->data.dimensions();
  require(dimensions.size() == kAxes.size(), "'", name, "' must have 4 dimensions, not ",
          dimensions.size());
  require(std::is_permutation(layout.begin(), layout.end(), kAxes.begin(), kAxes.end()),
          "the layout of '", name, "' must order the letters '", kAxes, "', but is '", layout, "'");

  Matrix m{buffer->data.untyped_data(), to_dtype(name, buffer->data.element_type())};
  const std::pair<int*, int64_t*> axes[] = {{&m.outer, &m.outer_stride},
                                            {&m.inner, &m.inner_stride},
                                            {&m.rows, &m.row_stride},
                                            {&m.cols, &m.col_stride}};
  int64_t stride = 1;
  for (int position = 3; position >= 0; --position) {
    const int64_t size = dimensions[position];
    require(size >= 1 && size <= kMaxAxisSize, "an axis of '", name, "' has size ", size,
            ", outside the limits of 1 and ", kMaxAxisSize);
    const auto [axis_size, axis_stride] = axes[kAxes.find(layout[position])];
    *axis_size = static_cast<int>(size);
    *axis_stride = size == 1 ? 0 : stride;
    stride *= size;
  }
  return m;
}

uint32_t* Call::words(std::string_view name, int64_t count) const {
  const Buffer* buffer = find(name);
  require(buffer != nullptr && buffer->data.element_type() == ffi::DataType::U32 &&
              int64_t(buffer->data.element_count()) >= count,
          "the call needs a buffer '", name, "' of ", count, " u32 words");
  return static_cast<uint32_t*>(buffer->data.untyped_data());
}

cudaStream_t Call::stream() const {
  const auto stream = context_.get<ffi::PlatformStream<cudaStream_t>>();
  if (!stream.has_value()) throw std::runtime_error("the call is valid, but not on a CUDA stream");
  return *stream;
}

}  // namespace jaxgemm
