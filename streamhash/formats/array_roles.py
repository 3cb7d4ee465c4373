"""Decide which of a file's arrays are the features, the labels, the ids and the offsets of bags."""

from streamhash.arrays.names import folded
from streamhash.formats.names import DEFAULT_NAMES, SINGULAR_NAMES, join_names, match_names
from streamhash.formats.request import ROLES, Request
from streamhash.formats.stored_arrays import StoredArrays
from streamhash.settings import option


def choose_arrays(arrays: StoredArrays, request: Request, where: str) -> dict[str, str]:
    """Return the name of each role's array: as the request has it, else by default, else the only matrix left."""
    chosen: dict[str, str] = {}

    def settle(role: str, candidates: list[str]) -> None:
        if len(candidates) != 1:
            raise _unclear(role, arrays, where)
        chosen[role] = candidates[0]

    def free() -> StoredArrays:
        return {name: array for name, array in arrays.items() if name not in chosen.values()}

    for role in ROLES:
        wanted = getattr(request, role)
        if isinstance(wanted, str):
            wanted = wanted.strip("/")
        if wanted is not None:
            settle(role, match_names(wanted, list(arrays), role, where))
    for role in ROLES:
        if role not in chosen and (found := _with_default_name(role, free())):
            settle(role, found)
    if len(arrays) > 1:
        for role, singular in SINGULAR_NAMES.items():
            found = [name for name, array in free().items() if folded(name) == singular and array.is_matrix]
            if role not in chosen and found:
                settle(role, found)
    if "features" not in chosen and "features" in request.roles:
        settle("features", [name for name, array in free().items() if array.is_matrix or len(arrays) == 1])
        if caveat := arrays[chosen["features"]].caveat:
            raise ValueError(caveat)
    return {role: name for role, name in chosen.items() if role in request.roles}


def _with_default_name(role: str, arrays: StoredArrays) -> list[str]:
    """Return the arrays that are named for a role. `x` and `y` are often axes, so they give way to whole words."""
    found = [name for name in arrays if folded(name) in DEFAULT_NAMES[role]]
    words = [name for name in found if folded(name) not in ("x", "y")]
    return words if any(arrays[name].is_matrix for name in words) else found


def _unclear(role: str, arrays: StoredArrays, where: str) -> ValueError:
    holdings = join_names([f"{name} ({' × '.join(map(str, array.shape))})" for name, array in arrays.items()])
    message = f"Cannot tell which array of {where} is the {role}. It holds {holdings}. Name one with {option(role)}."
    caveats = [array.caveat for array in arrays.values() if array.caveat]
    return ValueError(" ".join([message, *caveats[:1]]))
