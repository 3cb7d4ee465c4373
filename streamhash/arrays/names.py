"""Find columns by their names."""


def folded(name: str) -> str:
    return name.strip().casefold()


def positions(names: list[str], wanted: list[str], where: str) -> list[int]:
    """Where each wanted column is. Letter case counts only to settle a tie."""
    places: dict[str, list[int]] = {}
    for position, name in enumerate(names):
        places.setdefault(folded(name), []).append(position)
    found = []
    for name in wanted:
        alike = places.get(folded(name), [])
        alike = [position for position in alike if names[position] == name] or alike
        if len(alike) != 1:
            raise ValueError(f"One column named {name!r} is needed, but there are {len(alike)} in {where}.")
        found += alike
    return found
