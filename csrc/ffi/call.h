// One XLA custom call, read as named matrices and attributes.
//
// Every handler takes four-dimensional buffers and an attribute `buffers` that lists them,
// arguments first, as "name:layout,...". A layout orders the letters i and j (the batch levels),
// r (rows) and c (columns) from the slowest axis to the fastest. Sizes come from the buffers alone,
// so no attribute can send a kernel outside them.
#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <string_view>
#include <utility>
#include <vector>

#include "common/error.h"
#include "common/matrix.h"
#include "xla/ffi/api/ffi.h"

namespace jaxgemm {

namespace ffi = xla::ffi;

class Call {
 public:
  Call(ffi::Context context, ffi::RemainingArgs arguments, ffi::RemainingRets results,
       ffi::Dictionary attributes);

  Matrix matrix(std::string_view name) const;
  // An empty matrix if the call has no such buffer.
  Matrix optional_matrix(std::string_view name) const;
  // A buffer of 32-bit words that must hold at least `count`.
  uint32_t* words(std::string_view name, int64_t count) const;

  // An optional attribute. Absent, it counts as `fallback`.
  template <class T>
  T attribute_or(std::string_view name, T fallback) const {
    return attributes_.contains(name) ? attribute<T>(name) : fallback;
  }

  // The position of an optional attribute's value among `names`. Absent, it is the first.
  template <class Enum>
  Enum option(std::string_view name, std::initializer_list<std::string_view> names) const {
    const std::string_view value = attribute_or(name, *names.begin());
    const auto found = std::find(names.begin(), names.end(), value);
    require(found != names.end(), "there is no ", name, " '", value, "'");
    return static_cast<Enum>(found - names.begin());
  }

  int integer(std::string_view name) const { return attribute<int32_t>(name); }
  std::string_view text(std::string_view name) const { return attribute<std::string_view>(name); }

  // Handlers ask for the stream last, so that their checks also run where there is no GPU.
  cudaStream_t stream() const;

 private:
  struct Buffer {
    std::string_view name, layout;
    ffi::AnyBuffer data;
  };

  template <class T>
  T attribute(std::string_view name) const {
    const auto value = attributes_.get<T>(name);
    require(value.has_value(), "the attribute '", name, "' is missing or has the wrong type");
    return *value;
  }

  const Buffer* find(std::string_view name) const;

  ffi::Context context_;
  ffi::Dictionary attributes_;
  std::vector<Buffer> buffers_;
};

template <void (*kBody)(const Call&)>
ffi::Error run_handler(ffi::Context context, ffi::RemainingArgs arguments,
                       ffi::RemainingRets results, ffi::Dictionary attributes) {
  try {
    kBody(Call(context, arguments, results, attributes));
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(concat("jaxgemm: ", error.what()));
  } catch (const std::exception& error) {
    return ffi::Error::Internal(concat("jaxgemm: ", error.what()));
  }
}

}  // namespace jaxgemm

#define JAXGEMM_STAGE(symbol, stage, body)                                                     \
  extern "C" __attribute__((visibility("default"))) XLA_FFI_Error* symbol(XLA_FFI_CallFrame*); \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(                                                               \
      symbol, jaxgemm::run_handler<body>,                                                      \
      xla::ffi::Ffi::stage().Ctx<xla::ffi::Context>().RemainingArgs().RemainingRets().Attrs(), \
      {xla::ffi::Traits::kCmdBufferCompatible})

// Exports `target` and `target`_load. XLA calls the second before any of a program's kernels
// start, because loading a module beside a running collective can deadlock.
#define JAXGEMM_HANDLER(target, load, execute)        \
  JAXGEMM_STAGE(target##_load, BindInitialize, load); \
  JAXGEMM_STAGE(target, Bind, execute)
