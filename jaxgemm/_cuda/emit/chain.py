"""The one call that runs a Series."""

import jax
import jax.numpy as jnp

from jaxgemm._cuda import library
from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.emit.call import Buffer, call
from jaxgemm._cuda.emit.product import Call, call_of, restored
from jaxgemm._cuda.plan.chains import independent_runs, sources
from jaxgemm._cuda.plan.launch import Offer
from jaxgemm._program.norm import Norm
from jaxgemm._program.op import Outputs
from jaxgemm._program.product import Product
from jaxgemm._program.series import Earlier, Series, filled

_RESULTS = "out", "out_scales"


def emit_chain(offers: list[Offer | None], series: Series, gpu: Gpu) -> Outputs:
    whole = Call({}, {}, {"links": len(offers)})
    independent = {index for run in independent_runs(series) for index in run[1:]}
    for index, (link, offer) in enumerate(zip(series.links, offers, strict=True)):
        unread = filled(link, lambda x: jnp.zeros(x.shape, x.dtype))
        if isinstance(unread, Norm):
            own = _call_of_norm(unread)
        else:
            assert offer and isinstance(unread, Product)
            own = call_of(offer, unread, gpu)
        for name, source in sources(link).items():
            del own.arguments[name]
            own.attributes[f"{name}_from"] = f"{source.link}_{_RESULTS[source.leaf]}"
        if index in independent:
            own.attributes["is_independent"] = 1
        whole = whole.joined(f"{index}_", own)
    named = call(library.CHAIN, *whole)

    def result(x: Earlier) -> jax.Array:
        out, offer = named[f"{x.link}_out"], offers[x.link]
        return (restored(out, offer.launch.out) if offer else out).reshape(x.shape)

    return tuple(map(result, series.results))


def _call_of_norm(norm: Norm) -> Call:
    arrays = {"x": norm.x, "gain": norm.gain, "bias": norm.bias}
    cols = norm.x.shape[-1]
    arguments = {k: Buffer(x.reshape(1, 1, -1, cols)) for k, x in arrays.items() if x is not None}
    results = {"out": arguments["x"].like(norm.outputs[0].dtype)}
    return Call(arguments, results, {"epsilon": norm.epsilon, "centers": int(norm.centers)})
