"""Decide which of a file's arrays are the features, the labels, the ids and so on."""

from streamhash.arrays.names import folded
from streamhash.formats.names import DEFAULT_NAMES, SINGULAR_NAMES, join_names, match_names
from streamhash.formats.request import ROLE_OF_OPTION, LabelsAloneError, Request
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

    hashes = request.text or request.categories or (request.treatment and request.treatment.hashes)
    if hashes and "features" in request.roles:
        raise ValueError(f"{where} holds arrays, but text and categories are read only from tables and frames.")
    for role in ("features", "labels", "ids", "bag", "classes", "weights"):
        wanted = getattr(request, role)
        if wanted is None and (known := _known_name(role, request)) in arrays:
            wanted = known
        if isinstance(wanted, str):
            wanted = wanted.strip("/")
        if wanted is not None:
            settle(role, match_names(wanted, list(arrays), role, where))
    settled = {*chosen, "labels"} if "classes" in chosen else set(chosen)
    for role in DEFAULT_NAMES:
        if role not in settled and (found := _with_default_name(role, free())):
            settle(role, found)
    if len(arrays) > 1:
        for role, singular in SINGULAR_NAMES.items():
            found = [name for name, array in free().items() if folded(name) == singular and array.is_matrix]
            if role not in settled and role not in chosen and found:
                settle(role, found)
    if "features" not in chosen and "features" in request.roles:
        if request.corrects and not any(array.is_matrix and len(array.shape) > 1 for array in free().values()):
            raise LabelsAloneError(f"{where} has no features.")
        settle("features", [name for name, array in free().items() if array.is_matrix or len(arrays) == 1])
        if caveat := arrays[chosen["features"]].caveat:
            raise ValueError(caveat)
    return {role: name for role, name in chosen.items() if ROLE_OF_OPTION[role] in request.roles}


def _known_name(role: str, request: Request) -> str | None:
    """Return the name of the array that earlier files or a model took their classes or their weights from."""
    if request.expected and role == "classes" and request.labels is None:
        return request.expected.class_name
    return request.expected.weight_name if request.expected and role == "weights" else None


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
