// One XLA custom call, read as named matrices and attributes.
//
// Every handler takes four-dimensional buffers and an attribute `buffers` that lists them,
// arguments first, as "name:layout,...". A layout orders the letters i and j (the batch levels),
// r (rows) and c (columns) from the slowest axis to the fastest. Sizes come from the buffers alone,
// so no attribute can send a kernel outside them. A call is refused if its handler leaves any
// buffer or attribute unread: a later release may have put it there, and expects it to count.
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

// The name of the argument that holds what an earlier call wrote to this result.
inline std::string earlier(std::string_view result) { return "earlier_" + std::string(result); }

class Call {
 public:
  Call(ffi::Context context, ffi::RemainingArgs arguments, ffi::RemainingRets results,
       ffi::Dictionary attributes);

  // XLA passes slices of larger arrays without copying them. So a buffer may be aligned only to its
  // element, and a result may overlap an argument. This replaces such buffers by temporary ones,
  // and `write_back` copies the results out of those. A result may lie exactly where the argument
  // `overwritable` does, if it has the same type and layout, or where its `earlier` value does.
  void replace_misplaced(std::string_view overwritable, ffi::ScratchAllocator& pool);
  void write_back() const;

  // While a Part exists, every name of a buffer or an attribute gets its prefix. That tells apart
  // the links of a chain. In place of a buffer, a link may have an attribute of that name with
  // "_from" added, which gives the whole name of another's.
  class Part {
   public:
    Part(const Call& call, std::string_view prefix) : call_(call) { call.prefix_ = prefix; }
    ~Part() { call_.prefix_.clear(); }

   private:
    const Call& call_;
  };

  Matrix matrix(std::string_view name) const;
  // Returns an empty matrix if the call has no such buffer.
  Matrix optional_matrix(std::string_view name) const;
  // Returns a complex64 buffer as f32, with its contiguous axis twice as long. For a buffer of any
  // other type, or none, it returns an empty matrix.
  Matrix pairs(std::string_view name) const;
  // Returns a buffer of 32-bit words, which must hold at least `count`.
  uint32_t* words(std::string_view name, int64_t count) const;

  // Returns an optional attribute, or `fallback` if it is absent.
  template <class T>
  T attribute_or(std::string_view name, T fallback) const {
    return attributes_.contains(prefixed(name)) ? attribute<T>(name) : fallback;
  }

  // Returns the position of an optional attribute's value among `names`, or the first if it is
  // absent.
  template <class Enum>
  Enum option(std::string_view name, std::initializer_list<std::string_view> names) const {
    const std::string_view value = attribute_or(name, *names.begin());
    const auto found = std::find(names.begin(), names.end(), value);
    require(found != names.end(), "there is no ", name, " '", value, "'");
    return static_cast<Enum>(found - names.begin());
  }

  int integer(std::string_view name) const { return attribute<int32_t>(name); }
  std::string_view text(std::string_view name) const { return attribute<std::string_view>(name); }

  // Handlers ask for the stream last, once they have read and checked all of the call. So those
  // checks also run where there is no GPU.
  cudaStream_t stream() const;

 private:
  struct Buffer {
    std::string_view name, layout;
    ffi::AnyBuffer given;
    bool is_result;
    void* data = given.untyped_data();  // `replace_misplaced` may point this at a temporary buffer.

    size_t bytes() const;
    bool overlaps(const Buffer& other) const;
  };

  template <class T>
  T attribute(std::string_view own_name) const {
    const std::string name = prefixed(own_name);
    const auto value = attributes_.get<T>(name);
    mark_read(unread_attributes_, name);
    require(value.has_value(), "the attribute '", name, "' is missing or has the wrong type");
    return *value;
  }

  std::string prefixed(std::string_view name) const { return prefix_ + std::string(name); }
  static void mark_read(std::vector<std::string_view>& unread, std::string_view name);
  const Buffer* find(std::string_view name) const;
  static Matrix view(const Buffer& buffer, DType dtype, int per_element);
  // Says what is wrong with a buffer's address, or returns an empty string.
  std::string misplacement(const Buffer& buffer, std::string_view overwritable) const;

  ffi::Context context_;
  ffi::Dictionary attributes_;
  std::vector<Buffer> buffers_;
  mutable std::string prefix_;
  mutable std::vector<std::string_view> unread_buffers_, unread_attributes_;
};

template <class Body>
ffi::Error report_errors(Body&& body) {
  try {
    body();
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(concat("jaxgemm: ", error.what()));
  } catch (const std::exception& error) {
    return ffi::Error::Internal(concat("jaxgemm: ", error.what()));
  }
}

template <void (*kLoad)(const Call&)>
ffi::Error initialize(ffi::Context context, ffi::RemainingArgs arguments,
                      ffi::RemainingRets results, ffi::Dictionary attributes) {
  return report_errors([&] { kLoad(Call(context, arguments, results, attributes)); });
}

template <void (*kRun)(const Call&), const std::string_view& kOverwritable>
ffi::Error execute(ffi::ScratchAllocator pool, ffi::Context context, ffi::RemainingArgs arguments,
                   ffi::RemainingRets results, ffi::Dictionary attributes) {
  return report_errors([&] {
    Call call(context, arguments, results, attributes);
    call.replace_misplaced(kOverwritable, pool);
    kRun(call);
    call.write_back();
  });
}

}  // namespace jaxgemm

#define JAXGEMM_STAGE(symbol, binding, function)                                                  \
  extern "C" __attribute__((visibility("default"))) XLA_FFI_Error* symbol(XLA_FFI_CallFrame*);    \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(                                                                  \
      symbol, function, binding.Ctx<xla::ffi::Context>().RemainingArgs().RemainingRets().Attrs(), \
      {xla::ffi::Traits::kCmdBufferCompatible})

// Exports `target` and `target`_load. XLA calls the second before any of a program's kernels
// start, because loading a module beside a running collective can deadlock.
#define JAXGEMM_HANDLER(target, load, run, overwritable)                         \
  static constexpr std::string_view target##_overwrites = overwritable;          \
  JAXGEMM_STAGE(target##_load, xla::ffi::Ffi::BindInitialize(),                  \
                jaxgemm::initialize<jaxgemm::load>);                             \
  JAXGEMM_STAGE(target, xla::ffi::Ffi::Bind().Ctx<xla::ffi::ScratchAllocator>(), \
                (jaxgemm::execute<jaxgemm::run, target##_overwrites>))
