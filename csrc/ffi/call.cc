#include "ffi/call.h"

#include <algorithm>

#include "ffi/scratch.h"

namespace jaxgemm {
namespace {

constexpr std::string_view kAxes = "ijrc";

// Kernels index an axis with an int, and may look up to a few tiles past its end.
constexpr int64_t kMaxAxisSize = (int64_t{1} << 31) - 4096;

// TMA and vector accesses need this alignment.
constexpr uintptr_t kAlignment = 16;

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
    case ffi::DataType::S4:  // This is prepared FP4, unless an attribute says that it is int4.
      return DType::kE2M1;
    case ffi::DataType::U8:
      return DType::kE8M0;
    case ffi::DataType::S8:
      return DType::kI8;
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

void copy(void* target, const void* source, size_t bytes, cudaStream_t stream) {
  check_cuda(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDeviceToDevice, stream),
             "copying a slice");
}

}  // namespace

Call::Call(ffi::Context context, ffi::RemainingArgs arguments, ffi::RemainingRets results,
           ffi::Dictionary attributes)
    : context_(context), attributes_(attributes) {
  for (const std::string_view name : attributes) unread_attributes_.push_back(name);
  std::string_view list = text("buffers");
  const size_t count = arguments.size() + results.size();
  require(size_t(std::count(list.begin(), list.end(), ',')) + 1 == count, "the call has ", count,
          " buffers, but names '", list, "'");
  buffers_.reserve(count);
  for (size_t i = 0; i < count; ++i) {
    std::string_view entry = take_until(list, ',');
    const std::string_view name = take_until(entry, ':');
    unread_buffers_.push_back(name);
    const bool is_result = i >= arguments.size();
    buffers_.push_back({name, entry,
                        is_result ? **results.get<ffi::AnyBuffer>(i - arguments.size())
                                  : *arguments.get<ffi::AnyBuffer>(i),
                        is_result});
  }
}

// XLA's own count takes a byte for each 4-bit element.
size_t Call::Buffer::bytes() const {
  const ffi::DataType type = given.element_type();
  const bool is_packed = type == ffi::DataType::F4E2M1FN || type == ffi::DataType::S4;
  return is_packed ? ceil_div(given.element_count(), 2) : given.size_bytes();
}

bool Call::Buffer::overlaps(const Buffer& other) const {
  const char *own = static_cast<char*>(data), *others = static_cast<char*>(other.data);
  return this != &other && own < others + other.bytes() && others < own + bytes();
}

std::string Call::misplacement(const Buffer& buffer, std::string_view overwritable) const {
  if (reinterpret_cast<uintptr_t>(buffer.data) % kAlignment != 0) {
    return concat("does not start at a multiple of ", kAlignment, " bytes");
  }
  for (const Buffer& other : buffers_) {
    if (!buffer.is_result || !buffer.overlaps(other)) continue;
    require(!other.is_result, "the results '", buffer.name, "' and '", other.name, "' overlap");
    const bool coincide = buffer.data == other.data && buffer.layout == other.layout &&
                          buffer.given.element_type() == other.given.element_type() &&
                          buffer.bytes() == other.bytes();
    const bool may_coincide = other.name == overwritable || other.name == earlier(buffer.name);
    if (!may_coincide || !coincide) return concat("overlaps '", other.name, "'");
  }
  return {};
}

void Call::replace_misplaced(std::string_view overwritable, ffi::ScratchAllocator& pool) {
  for (Buffer& buffer : buffers_) {
    const std::string fault = misplacement(buffer, overwritable);
    if (fault.empty()) continue;
    const auto stream = context_.get<ffi::PlatformStream<cudaStream_t>>();
    void* stand_in = stream.has_value() ? scratch_memory(pool, buffer.bytes(), *stream) : nullptr;
    require(stand_in != nullptr, "'", buffer.name, "' ", fault, ", and the GPU has no room for a ",
            "copy of its ", buffer.bytes(),
            " bytes: pass the sliced array, or the result, through `jax.lax.optimization_barrier`");
    if (!buffer.is_result) copy(stand_in, buffer.data, buffer.bytes(), *stream);
    buffer.data = stand_in;
  }
}

void Call::write_back() const {
  for (const Buffer& buffer : buffers_) {
    void* place = buffer.given.untyped_data();
    if (buffer.is_result && buffer.data != place)
      copy(place, buffer.data, buffer.bytes(), stream());
  }
}

void Call::mark_read(std::vector<std::string_view>& unread, std::string_view name) {
  unread.erase(std::remove(unread.begin(), unread.end(), name), unread.end());
}

const Call::Buffer* Call::find(std::string_view own_name) const {
  std::string name = prefixed(own_name);
  if (!prefix_.empty() && attributes_.contains(name + "_from")) {
    name = text(std::string(own_name) + "_from");
  }
  mark_read(unread_buffers_, name);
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
  return view(*buffer, to_dtype(name, buffer->given.element_type()), 1);
}

Matrix Call::pairs(std::string_view name) const {
  const Buffer* buffer = find(name);
  const bool is_complex = buffer && buffer->given.element_type() == ffi::DataType::C64;
  return is_complex ? view(*buffer, DType::kF32, 2) : Matrix{};
}

Matrix Call::view(const Buffer& buffer, DType dtype, int per_element) {
  const std::string_view name = buffer.name, layout = buffer.layout;
  const auto dimensions = buffer.given.dimensions();
  require(dimensions.size() == kAxes.size(), "'", name, "' must have 4 dimensions, not ",
          dimensions.size());
  require(std::is_permutation(layout.begin(), layout.end(), kAxes.begin(), kAxes.end()),
          "the layout of '", name, "' must order the letters '", kAxes, "', but is '", layout, "'");

  Matrix m{buffer.data, dtype};
  const std::pair<int*, int64_t*> axes[] = {{&m.outer, &m.outer_stride},
                                            {&m.inner, &m.inner_stride},
                                            {&m.rows, &m.row_stride},
                                            {&m.cols, &m.col_stride}};
  int64_t stride = 1;
  for (int position = 3; position >= 0; --position) {
    const int64_t size = dimensions[position] * (position == 3 ? per_element : 1);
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
  require(buffer != nullptr && buffer->given.element_type() == ffi::DataType::U32 &&
              int64_t(buffer->given.element_count()) >= count,
          "the call needs a buffer '", name, "' of ", count, " u32 words");
  return static_cast<uint32_t*>(buffer->data);
}

cudaStream_t Call::stream() const {
  for (const auto* unread : {&unread_buffers_, &unread_attributes_}) {
    if (unread->empty()) continue;
    throw std::invalid_argument(concat(
        "this library has no use for the ", unread == &unread_buffers_ ? "buffer '" : "attribute '",
        unread->front(),
        "' in this call: upgrade jaxgemm to the release that exported the function, or later"));
  }
  const auto stream = context_.get<ffi::PlatformStream<cudaStream_t>>();
  if (!stream.has_value()) throw std::runtime_error("the call is valid, but not on a CUDA stream");
  return *stream;
}

}  // namespace jaxgemm
