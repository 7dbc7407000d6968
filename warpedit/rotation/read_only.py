"""A rotated weight is computed at each use, so a write to it would vanish. This type refuses the write."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from warpedit.errors import WarpeditError


class _AnyTensor(torch._C._TensorMeta):
    def __instancecheck__(cls, instance: Any) -> bool:
        # torch.testing compares two tensors only if one is an instance of the other's type.
        return isinstance(instance, Tensor)


class ReadOnlyWeight(Tensor, metaclass=_AnyTensor):
    """Like nn.Parameter, it adds nothing to an operation, and what is computed from it is a plain tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise WarpeditError(
            "A rotated layer's weight is computed, so writing to it (as merging a LoRA adapter does) would have "
            "no effect. Call fold_model(model) first, then merge or write."
        )

    data = property(lambda self: self.detach().as_subclass(ReadOnlyWeight), _refuse)
    __iadd__ = __isub__ = __imul__ = __itruediv__ = __setitem__ = _refuse

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone()


for _name in dir(Tensor):
    if _name.endswith("_") and not _name.startswith("_") and _name not in ("requires_grad_", "detach_"):
        setattr(ReadOnlyWeight, _name, ReadOnlyWeight._refuse)


def read_only(weight: Tensor) -> Tensor:
    traced = torch.compiler.is_compiling() or type(weight) is not Tensor
    return weight if traced else weight.as_subclass(ReadOnlyWeight)
