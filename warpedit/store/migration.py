"""A manifest of format 1 as one of format 2. Its files stay as they are; store/format1.py reads those."""

import hashlib
import json
from typing import Any

_STATE = ("classes", "head", "tuned", "masks")


def from_format_1(content: dict[str, Any]) -> dict[str, Any]:
    """The ids come from the stored text alone, so that every copy of a history gets the same ones."""
    setup, sessions, seen = content["setup"], [], set[str]()
    chain: Any = setup
    for old in content["sessions"]:
        chain = hashlib.sha256(json.dumps([chain, old], sort_keys=True).encode()).hexdigest()[:16]
        needed = [setup[key] for key in ("description", "weights", "bases")] + [old[k] for k in (*_STATE, "report")]
        files = {one["name"]: one for one in needed if one and one["name"] not in seen}
        seen.update(files)
        names = {key: old[key] and old[key]["name"] for key in (*_STATE, "report")}
        session = {key: value for key, value in old.items() if key not in _STATE}
        session |= {"id": chain, "report": names.pop("report"), "state": names, "files": list(files.values())}
        if old["action"] == "rollback":
            session["restores"] = old["summary"].rpartition(" ")[2]
        sessions.append(session)
    return {"setups": [setup], "sessions": sessions}
