"""One file: a zip of a JSON document, and of the NumPy arrays that it refers to."""

import json
import os
import uuid
import zipfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxlik.status import InputError

FORMAT = 2
DOCUMENT = "jaxlik.json"


def write(contents: dict[str, Any], path: str | os.PathLike) -> None:
    arrays: dict[str, np.ndarray] = {}

    def encoded(value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic | jax.Array):
            arrays[name := f"{len(arrays)}.npy"] = np.asarray(value)
            return {"$array": name}
        if type(value) is dict and all(type(key) is str for key in value):
            return {key: encoded(item) for key, item in value.items()}
        if type(value) in (list, tuple):
            items = [encoded(item) for item in value]
            return items if type(value) is list else {"$tuple": items}
        if value is None or isinstance(value, str | int | float):
            return value
        raise InputError(
            f"The fit holds a {type(value).__name__}, which cannot be saved as plain data. Build "
            "parameters from arrays, lists, tuples and dicts with text keys, or use pickle."
        )

    document = json.dumps(encoded({"format": FORMAT, **contents}), indent=1)
    target = Path(path).resolve()
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with open(draft, "xb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                archive.writestr(DOCUMENT, document, zipfile.ZIP_DEFLATED)
                for name, array in arrays.items():
                    with archive.open(name, "w", force_zip64=True) as member:
                        np.save(member, array, allow_pickle=False)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except FileNotFoundError as error:
        raise FileNotFoundError(error.errno, error.strerror, str(target.parent)) from None
    finally:
        draft.unlink(missing_ok=True)


def read(path: str | os.PathLike) -> dict[str, Any]:
    def decoded(found: dict[str, Any]) -> Any:
        if list(found) == ["$array"]:
            with archive.open(found["$array"]) as member:
                return np.lib.format.read_array(member, allow_pickle=False)
        return tuple(found["$tuple"]) if list(found) == ["$tuple"] else found

    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                if (member := archive.testzip()) is not None:
                    raise zipfile.BadZipFile(f"wrong checksum for {member}")
                document = archive.read(DOCUMENT)
                if (version := json.loads(document)["format"]) <= FORMAT:
                    return json.loads(document, object_hook=decoded)
        except Exception as error:  # a broken zip raises nearly every kind
            raise damaged(path, error) from error
    raise InputError(
        f"{path} has format {version}, from a newer version of jaxlik; this one reads up to "
        f"{FORMAT}. Upgrade: pip install -U jaxlik"
    )


def damaged(path: str | os.PathLike, error: Exception) -> InputError:
    return InputError(f"{path} is damaged, or was not written by jl.save: {error!r}.")
