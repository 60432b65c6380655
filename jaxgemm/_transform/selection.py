"""The pass that chooses which products convert, and the recipe of each."""

import dataclasses
from collections.abc import Callable, Collection, Sequence

import jax

from jaxgemm._api.recipes import RECIPES
from jaxgemm._cuda import device
from jaxgemm._program.recipe import Recipe
from jaxgemm._spec.precision import is_highest
from jaxgemm._transform.defaults import ROUTER
from jaxgemm._transform.graph import Op, Parameter, Path
from jaxgemm._transform.plain import PlainProduct
from jaxgemm._transform.products import FUSED_WITH_LOSS, Product
from jaxgemm._transform.sizes import sizes_of, why_no_gain

Where = Callable[[Path, jax.ShapeDtypeStruct], bool | str | None]
DENSE = "dense"


@dataclasses.dataclass
class Selection:
    """The user's choices for one call, and for the derivative rules that are traced after it."""

    recipe: Recipe | None
    where: Where | None
    spared: dict[Parameter, str]
    examples: int = 1  # A `vmap` around the call maps over so many.
    small: dict[Product, str] = dataclasses.field(default_factory=dict)  # Why each stays in JAX.
    _narrow: set[Product] = dataclasses.field(default_factory=set)
    _answers: dict[Parameter, bool | str] = dataclasses.field(default_factory=dict)
    _reasons: dict[PlainProduct, str | None] = dataclasses.field(default_factory=dict)

    def select(self, products: Sequence[Product], linear: Collection[Op] = ()) -> None:
        """Makes each picked product its operation's rewrite, and gives it any recipe.

        The `linear` ones act on tangents. JAX will transpose those, which a recipe does not allow.
        """
        for product in products:
            product.examples = self.examples
        sizes, gpu = sizes_of(products), device.local_gpu()
        self._narrow |= {product for product, size in sizes.items() if size.is_narrow}
        for product in products:
            if not self.converts(product):
                # A classifier that reports its accuracy looks like a router, but has a loss.
                product.op.candidate = product if self.where is None else None
                continue
            answer = self.answer(product.parameter)
            if product.op not in linear and not product.blocks and not self.exemption(product):
                product.recipe = self.recipe if answer is True else self._named_recipe(answer)
            size = sizes.get(product)
            product.yields = bool(size or product.op.params.get("yields")) and answer != DENSE
            # The planner would hand it back, but only JAX's own equations keep all XLA's fusions.
            may_stay = product.yields and not product.recipe
            kinds = product.result.dtype, product.precision
            if gpu and size and may_stay and not size.may_gain(gpu, *kinds):
                product.op.candidate = product
                self.small[product] = why_no_gain(gpu, *kinds)
            else:
                product.op.rewrite = product.op.rewrite or product  # A layer has its own.

    def select_plain(self, products: Sequence[PlainProduct]) -> None:
        for product in products:
            if not product.op.rewrite and not self.why_it_stays(product):
                product.op.rewrite = product

    def why_it_stays(self, product: PlainProduct) -> str | None:
        """With no GPU here, the prices are an H100's, as in `explain` and in an export."""
        if product not in self._reasons:
            reason = product.why_it_stays(device.local_gpu() or device.H100, self.examples)
            refusals = (self.refusal(x.weight.parameter) for x in product.op.inputs if x.weight)
            self._reasons[product] = reason or next(filter(None, refusals), None)
        return self._reasons[product]

    def converts(self, product: Product) -> bool:
        is_needed = product.parameter.is_quantized or product.outcome == FUSED_WITH_LOSS
        return is_needed or not self.refusal(product.parameter)

    def answer(self, parameter: Parameter) -> bool | str:
        """What `where` says of it: a name, or whether it is picked."""
        if self.where is not None and parameter not in self._answers:
            weight = jax.ShapeDtypeStruct(parameter.shape, parameter.dtype)
            answer = self.where(parameter.path, weight)
            self._answers[parameter] = (isinstance(answer, str) and answer) or bool(answer)
        return self._answers.get(parameter, True)

    def refusal(self, parameter: Parameter) -> str | None:
        """Why its products stay in JAX. A router's do, so that no near tie falls another way."""
        if self.where is not None:
            return None if self.answer(parameter) else f"`where` does not pick {parameter}"
        return f"{parameter} is {ROUTER}" if self.spared.get(parameter) == ROUTER else None

    def exemption(self, product: Product) -> str | None:
        """Why the defaults keep a recipe from it."""
        if self.where is not None:
            return None
        if kind := self.spared.get(product.parameter):
            return f"it is {kind}"
        if self.recipe and is_highest(product.precision):
            name = getattr(product.precision, "name", "of an algorithm")
            return f"it asks for the precision {name}"
        if self.recipe and product in self._narrow:
            return "it is so narrow that quantizing its many tokens would cost more than FP8 saves"
        return None

    def _named_recipe(self, answer: bool | str) -> Recipe | None:
        if answer and answer not in (*RECIPES, DENSE):
            names = ", ".join(map(repr, (*RECIPES, DENSE)))
            raise ValueError(f"`where` returned {answer!r}. Return True, False, or one of {names}.")
        return RECIPES.get(str(answer))
