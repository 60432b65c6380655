"""RMSNorm and LayerNorm."""

import jax
from jax import lax

from jaxgemm._arrays.node import static, typed
from jaxgemm._program.op import Op, Outputs, Run
from jaxgemm._spec.formats import BF16, F32


class Norm(Op[Outputs]):
    """Along the last axis, in float32, with one rounding to bf16."""

    title = "norm"

    x: jax.Array
    gain: jax.Array | None  # This and the bias are vectors of one dtype.
    bias: jax.Array | None
    epsilon: float = static()
    centers: bool = static()  # Whether it first subtracts the mean, as LayerNorm does.

    @property
    def outputs(self) -> Outputs:
        return (typed(self.x.shape, BF16),)

    def expand(self, run: Run) -> Outputs:
        y = self.x.astype(F32)
        y = y - y.mean(-1, keepdims=True) if self.centers else y
        y *= lax.rsqrt((y * y).mean(-1, keepdims=True) + self.epsilon)
        y = y if self.gain is None else y * lax.broadcast_to_rank(self.gain.astype(F32), y.ndim)
        y = y if self.bias is None else y + lax.broadcast_to_rank(self.bias.astype(F32), y.ndim)
        return (y.astype(BF16),)
