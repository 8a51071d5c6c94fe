"""Writes the manifest.json that dbt would, in a third of the time and without holding it in memory."""

import copy
import dataclasses
import functools
from pathlib import Path
from typing import Any

from dbt_common.utils.encoding import JSONEncoder

_AS_ARTIFACT = {"omit_none": False, "context": {"artifact": True}}
# Nearly all of a manifest. dbt converts each of these to a dict, to another class, and to a dict again.
_LARGE_PARTS = ("nodes", "macros")
_AT_ONCE = 100


def write_manifest(manifest: Any, path: Path) -> None:
    manifest.build_parent_and_child_maps()
    manifest.build_group_map()
    shell = copy.copy(manifest)
    for part in _LARGE_PARTS:
        setattr(shell, part, {})
    rest = shell.writable_manifest().to_dict(**_AS_ARTIFACT)
    rest |= {name: getattr(manifest, name) for name in ("parent_map", "child_map", "group_map")}
    encode = JSONEncoder(check_circular=False).encode
    with path.open("w", encoding="utf-8") as file:
        file.write(encode({name: value for name, value in rest.items() if name not in _LARGE_PARTS})[:-1])
        for part in _LARGE_PARTS:
            file.write(f', "{part}": {{')
            items = list(getattr(manifest, part).items())
            for at in range(0, len(items), _AT_ONCE):
                text = encode({unique_id: _as_artifact(node) for unique_id, node in items[at : at + _AT_ONCE]})
                file.write(f", {text[1:-1]}" if at else text[1:-1])
            file.write("}")
        file.write("}")


def _as_artifact(node: Any) -> dict[str, Any]:
    fields: dict[str, Any] = node.to_dict(**_AS_ARTIFACT)
    for name in fields.keys() - _public_fields(node.resource_class()):
        del fields[name]
    return fields


@functools.cache
def _public_fields(resource_class: type) -> frozenset[str]:
    return frozenset(field.name for field in dataclasses.fields(resource_class))
