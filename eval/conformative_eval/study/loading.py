"""Finding a study by file or preset name, with those that it extends."""

import tomllib
from functools import reduce
from pathlib import Path
from typing import Any

from conformative import UserError
from conformative_client.containers import names_a_data_set
from conformative_eval.study.spec import Study, merged

_PRESETS = Path(__file__).with_name("presets")
_FOR_ANY_PAIR = ("gap", "conformative", "paper")
_WHOLE = ("demo", "stages-olmo", "stages-olmo2")


def preset_names() -> list[str]:
    return [*_WHOLE, *(f"{kind}-{pair}" for kind in _FOR_ANY_PAIR for pair in _pairs())]


def load_study(name: str, overrides: dict[str, Any] | None = None) -> Study:
    return Study.parse(merged(_find(name, Path(), ()), overrides or {}), name)


def _find(name: str, folder: Path, extending: tuple[Path, ...]) -> dict[str, Any]:
    kind, _, pair = name.partition("-")
    if name in _WHOLE + _FOR_ANY_PAIR:
        return _read(_PRESETS / f"{name}.toml", extending)
    if kind in _FOR_ANY_PAIR and pair in _pairs():
        return merged(_find(kind, folder, extending), {"pair": _pairs()[pair]})
    if not (folder / name).is_file():
        raise UserError(f"{folder / name} is no file, and no preset ({', '.join(preset_names())}).")
    return _read(folder / name, extending)


def _read(path: Path, extending: tuple[Path, ...]) -> dict[str, Any]:
    if path.resolve() in extending:
        raise UserError(f"{path} extends itself.")
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: not valid TOML in UTF-8 ({error}).") from None
    arms = table.get("arms")
    _anchor(table.get("data"), "path", path.parent)
    for arm in arms.values() if isinstance(arms, dict) else ():
        _anchor(arm, "file", path.parent)
    parents = table.pop("extends", [])
    names = map(str, parents if isinstance(parents, list) else [parents])
    tables = [_find(name, path.parent, (*extending, path.resolve())) for name in names]
    return reduce(merged, [*tables, table])


def _anchor(table: Any, key: str, folder: Path) -> None:
    """A path is relative to the file that gives it."""
    name = table.get(key) if isinstance(table, dict) else None
    if isinstance(name, str) and not names_a_data_set(name, folder):
        table[key] = str(folder / Path(name).expanduser())


def _pairs() -> dict[str, Any]:
    return tomllib.loads((_PRESETS / "pairs.toml").read_text(encoding="utf-8"))
