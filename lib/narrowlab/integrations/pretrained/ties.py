"""transformers lists tied weights by name, and a quantized one has other names."""

from typing import Any

from narrowlab.convert.checkpoint.contents import join
from narrowlab.nn.linear import QuantLinear
from narrowlab.nn.owner import MATRIX, MatrixOwner, matrix_of

DENSE_TIES = "_dense_ties"  # an attribute, which holds the two lists as they were
LISTS = "_tied_weights_keys", "all_tied_weights_keys"


def retie(model: Any) -> None:
    """Make the lists of one `PreTrainedModel` say what its layers now share."""
    for name, before in vars(model).pop(DENSE_TIES, {}).items():
        vars(model).pop(name)
        vars(model).update({} if before is None else {name: before})
    dense, ties = vars(model).get(LISTS[1], {}), {}
    for target, source in dense.items():
        ours, theirs = _stored(model, target), _stored(model, source)
        if not (ours or theirs):
            ties[target] = source
        ties |= {name: theirs[key] for key, name in ours.items() if key in theirs}
    if ties != dense:
        vars(model)[DENSE_TIES] = {name: vars(model).get(name) for name in LISTS}
        vars(model).update({name: dict(ties) for name in LISTS})


def _stored(model: Any, weight: str) -> dict[int, str]:
    """The names of the tensors that stand for `weight`, by identity; none if it is dense."""
    path, _, key = weight.rpartition(".")
    try:
        module = model.get_submodule(path)
    except AttributeError:
        return {}
    if key != "weight" or (matrix := matrix_of(module)) is None:
        return {}
    path = join(path, MATRIX) if isinstance(module, MatrixOwner) else path
    prefix = matrix.format.prefix if isinstance(matrix, QuantLinear) else ""
    return {id(tensor): join(path, prefix + key) for key, tensor in matrix.tensors.items()}
