"""dbt's docs as one page, which needs no server."""

import re

from runner.logs.masking import Mask
from runner.outcome import RunError

_PLACE = re.compile(rb'"(MANIFEST|CATALOG)\.JSON INLINE DATA"')


def docs_page(index: bytes, manifest: bytes, catalog: bytes, mask: Mask) -> bytes:
    # The data stands in a script, which `</script>` in a model's SQL or description would end.
    data = {b"MANIFEST": manifest, b"CATALOG": catalog}
    page, places = _PLACE.subn(lambda place: mask.in_json(data[place[1]]).replace(b"<", b"\\u003c"), index)
    if places != len(data):
        raise RunError("This version of dbt's docs page has no place for its data.")
    return page
