// How a block's scale is rounded.
#pragma once

namespace jaxgemm {

// kExactUp is training's rule for block FP8: MX's "up", with no least amax.
enum class Rounding { kNearest, kDown, kUp, kExactUp };

}  // namespace jaxgemm
