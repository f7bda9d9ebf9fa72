"""Numbers class names as the model's config.json does."""

from collections import Counter
from pathlib import Path

from ..readers import sidecars


def from_config(names: list[str], model_folder: Path | None, used: list[str]) -> list[int] | None:
    """Return the number of each name, if the model's config.json knows them all. The file is then noted in `used`."""
    path = sidecars.find(model_folder, "config.json")
    config = sidecars.read_json(path)
    for key in ("id2label", "label2id"):
        table = config.get(key)
        if not isinstance(table, dict):
            continue
        if key == "id2label":
            entries = [(str(name), str(number)) for number, name in table.items()]
        else:
            entries = [(str(name), str(number)) for name, number in table.items()]
        numbers = _look_up(names, entries)
        if numbers is None:
            folded_entries = [(name.casefold(), number) for name, number in entries]
            numbers = _look_up([name.casefold() for name in names], folded_entries)
        if numbers is not None:
            used.append(f"'{path}' (the numbers of the classes)")
            return numbers
    return None


def _look_up(names: list[str], entries: list[tuple[str, str]]) -> list[int] | None:
    """Return the number of each name, if each is in just one of the (name, number) entries."""
    numbers = {name: number for name, number in entries if number.isdecimal()}
    occurrences = Counter(name for name, _ in entries)
    if all(name in numbers and occurrences[name] == 1 for name in names):
        return [int(numbers[name]) for name in names]
    return None
