"""Element types, by the names that NumPy, torch and JAX share, and by DLPack's codes."""

import sys
from typing import Any, NamedTuple

from ucx_md._base.errors import InvalidParamError
from ucx_md._base.interrupts import reraise_interrupt


class DType(NamedTuple):
    name: str
    code: int
    bits: int
    kind: str  # the array interface's letter; "V" where it has none

    @property
    def itemsize(self) -> int:
        return self.bits // 8

    @property
    def typestr(self) -> str:
        return f"{'|' if self.bits == 8 else '<'}{self.kind}{self.itemsize}"


_FLOAT8 = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
_ALL = (
    DType("bool", 6, 8, "b"),
    *(DType(f"int{bits}", 0, bits, "i") for bits in (8, 16, 32, 64)),
    *(DType(f"uint{bits}", 1, bits, "u") for bits in (8, 16, 32, 64)),
    *(DType(f"float{bits}", 2, bits, "f") for bits in (16, 32, 64)),
    DType("bfloat16", 4, 16, "V"),
    *(DType(f"float8_{name}", code, 8, "V") for code, name in enumerate(_FLOAT8, 7)),
    DType("float4_e2m1fn_x2", 17, 8, "V"),  # two values in each element
    DType("complex32", 5, 32, "V"),
    *(DType(f"complex{bits}", 5, bits, "c") for bits in (64, 128)),
)
_KNOWN: dict[object, DType] = {
    key: dtype
    for dtype in _ALL
    for key in (dtype, dtype.name, f"torch.{dtype.name}", (dtype.code, dtype.bits))
} | {
    key: dtype for dtype in _ALL if dtype.kind != "V" for key in (dtype.typestr, dtype.typestr[1:])
}


def describe(dtype: Any) -> DType:
    """Look up a name, a type string ("<f4"), DLPack's code and bits, or a library's dtype.

    For any other type, such as a record or another byte order, the result has the type's name and
    `bits` is 0.
    """
    try:
        return _KNOWN[dtype if isinstance(dtype, str | tuple) else _name(dtype)]
    except (KeyError, TypeError, ValueError) as error:
        reraise_interrupt(error)
        return DType(str(dtype), -1, 0, "V")


def resolve(dtype: Any) -> DType:
    """Like `describe`, but refuse a type that a Buffer cannot have."""
    if not (found := describe(dtype)).bits:
        names = ", ".join(each.name for each in _ALL)
        raise InvalidParamError(f"{dtype!r} is no dtype of a Buffer; use one of {names}")
    return found


def _name(dtype: Any) -> str:
    # NumPy need not be imported here: a caller that has a scalar type of NumPy, CuPy or JAX has
    # already imported it.
    numpy = sys.modules.get("numpy")
    return str(numpy.dtype(dtype) if numpy and isinstance(dtype, type) else dtype)
