"""Reads a complex operand from before its conjugation, or from before it was made complex.

The pass that splits it then flips the sign itself, and a real operand halves the arithmetic.
"""

from typing import Any

from jaxgemm._primitives.slices import made_by


def before_conjugation(value: Any) -> Any:
    """The MLIR value of which this one is the conjugate, or None. StableHLO spells that out."""
    if made_by(value) != "complex":
        return None
    real, negated = value.owner.operands
    if (made_by(real), made_by(negated)) != ("real", "negate"):
        return None
    (source,), (imaginary,) = real.owner.operands, negated.owner.operands
    is_own = made_by(imaginary) == "imag" and imaginary.owner.operands[0] == source
    return source if is_own and source.type == value.type else None


def before_promotion(value: Any) -> Any:
    """The float32 MLIR value that was cast to this complex one, or None."""
    source = value.owner.operands[0] if made_by(value) == "convert" else None
    return source if source is not None and str(source.type.element_type) == "f32" else None
